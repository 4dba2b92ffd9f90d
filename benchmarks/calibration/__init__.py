"""Holds the host model's cycles against timings that others have measured on a card."""
