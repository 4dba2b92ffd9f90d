"""Other libraries' calling conventions. Each turns its arguments into a Problem."""
