"""The op in pure torch, as a loop over tiles."""
