"""The installation report and the self-test."""
