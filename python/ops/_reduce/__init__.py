"""argmax and the reductions."""
