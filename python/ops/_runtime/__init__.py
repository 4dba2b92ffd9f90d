"""What every op shares: registration, the choice of backend, and the launch."""
