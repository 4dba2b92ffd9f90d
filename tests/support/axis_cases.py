"""Shapes, layouts and values that the tests of argmax, the reductions and pows share."""

import torch
from hypothesis import strategies as st

from torch_ascend_ops import reduce_max, reduce_mean, reduce_min, reduce_sum

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
DTYPES = [*FLOATS, torch.int32]
INF, NAN = float("inf"), float("nan")
PEERS = {
    reduce_sum: torch.sum,
    reduce_mean: torch.mean,
    reduce_max: torch.amax,
    reduce_min: torch.amin,
}

# [outer, length, inner], reduced along the middle. Each reaches another branch of the tiling.
SHAPES = {
    "one element": (1, 1, 1),
    "rows of one": (70, 1, 1),
    "short rows": (2500, 3, 1),
    "rows within a vector": (300, 47, 1),
    "rows just past a vector": (248, 65, 1),
    "aligned rows": (50, 1024, 1),
    "rows of a tile": (3, 5001, 1),
    "rows of many tiles": (50, 20001, 1),
    "one row over all cores": (1, 151936, 1),
    "columns of one": (2, 1, 300),
    "short wide columns": (1, 3, 9001),
    "small slabs": (90, 5, 37),
    "columns of many tiles": (25, 333, 130),
    "columns over all cores": (1, 2100, 257),
    "small narrow slabs": (700, 7, 3),
    "narrow slabs": (11, 300, 5),
    "long narrow columns": (1, 50021, 3),
    "long aligned narrow columns": (2, 3001, 16),
}


def name(value):
    return str(value).removeprefix("torch.")


def sample(shape, dtype):
    """Random values. int32 uses its whole range, which float32 cannot hold."""
    if dtype is torch.int32:
        return torch.randint(-(2**31), 2**31, shape).to(dtype)
    return torch.randn(shape, dtype=dtype)


@st.composite
def layouts(draw, dtypes=tuple(DTYPES)):
    """A function from a device to a small tensor there: sliced, permuted or expanded, with ties."""
    dtype = draw(st.sampled_from(dtypes))
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 8, 17, 70]), max_size=4))
    while torch.Size(shape).numel() > 20000:
        shape.pop()
    cuts = [draw(st.sampled_from([(0, 1), (0, 1), (1, 1), (3, 1), (0, 2)])) for _ in shape]
    order = draw(st.permutations(range(len(shape))))
    expanded = [draw(st.integers(0, 7)) == 0 for _ in shape]
    special = draw(st.sampled_from([(), (0.0, -0.0), (INF,), (-INF,), (NAN, INF, -INF)]))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))

    stored = [start + size * step for size, (start, step) in zip(shape, cuts, strict=True)]
    base = torch.randint(-9, 10, stored, generator=generator).to(dtype)
    for value in special if dtype.is_floating_point else ():
        base[torch.rand(stored, generator=generator) < 0.03] = value

    def on(device):
        x = base.to(device)[tuple(slice(start, None, step) for start, step in cuts)]
        x = x[tuple(slice(1 if repeat else None) for repeat in expanded)].expand(shape)
        return x.permute(order)

    return on


def assert_same(actual, expected):
    """Equal in dtype, shape and every value, with NaN equal to NaN."""
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def largest_allocation(function):
    """The bytes of the largest block of CPU memory that torch hands out during the call."""
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    return max(event.self_cpu_memory_usage for event in profile.events())
