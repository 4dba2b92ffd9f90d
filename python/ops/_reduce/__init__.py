"""argmax and the reductions."""

from .reductions import reduce_max, reduce_mean, reduce_min, reduce_sum

__all__ = ["reduce_max", "reduce_mean", "reduce_min", "reduce_sum"]
