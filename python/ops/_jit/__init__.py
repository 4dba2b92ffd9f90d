"""Builds users' own Ascend C. Only parameters.py and card.py need torch."""
