"""Published timings, and how each is modelled. docs/cost-model.md names the sources."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch

from .replicas import Times, extended, fields, halves, mix, model


@dataclass(frozen=True)
class Row:
    kernel: str
    pipe: str
    measured_us: float
    modelled_us: float
    fitted: bool
    """Whether a constant of the model was chosen to match this timing."""


def _rows(kernel: str, measured: Mapping[str, float], modelled: Times) -> Iterator[Row]:
    """A star after a pipe's name marks a timing that was fitted to."""
    for key, us in measured.items():
        pipe = key.removesuffix("*")
        yield Row(kernel, pipe, us, modelled[pipe], fitted=pipe != key)


def _add(cores: int, tile: int, options: tuple[int, ...], tiles: int) -> Times:
    x, y, z = halves(3, cores, tiles * tile)
    return model("memory.asc", "AddRows", cores, x, y, z, tiles * tile, tile, *options)


def adds() -> Iterator[Row]:
    """8192 x 8192 halves, at the pace of each core's 9th to 24th tile."""
    aligned, staggered = (32 << 10, 64 << 10, 96 << 10), (2 * 16256, 128 << 10, 64 << 10)
    for name, cores, tile, buffers, bypass_l2, places, measured in [
        ("1 core, tile 4096", 1, 4096, 1, 0, aligned, {"all": 6909.6, "V*": 761.65, "MTE2*": 6209}),
        ("48 cores, tile 4096", 48, 4096, 1, 0, aligned, {"all": 306.6}),
        ("48 cores, tile 16384", 48, 16384, 1, 0, aligned, {"all*": 268.5, "V*": 12.85}),
        ("and double buffers", 48, 16384, 2, 0, aligned, {"all*": 264.0}),
        ("and L2 bypassed", 48, 16384, 2, 1, aligned, {"all": 187.7}),
        ("and no bank conflicts", 48, 16256, 2, 1, staggered, {"all": 184.5, "V*": 6.95}),
    ]:
        run = functools.partial(_add, cores, tile, (buffers, bypass_l2, *places))
        yield from _rows(f"add, {name}", measured, extended(run, 8, 24, 8192**2 / cores / tile))


def _load(memory: str, cols: int, tile: tuple[int, int], passes: int, rows: int) -> Times:
    cores = 48 if memory == "Ub" else 24
    plan = fields(rows // cores, cols, *tile, passes, 0)
    return model("memory.asc", f"LoadTo{memory}", cores, halves(rows, cols), plan)


def loads() -> Iterator[Row]:
    """12288 rows of halves, of which part are loaded here; and 6144 x 512 that all share."""
    for memory, cols, tile, passes, measured in [
        ("Ub", 12288, (1, 64), 1, {"all*": 564.8}),
        ("Ub", 12288, (64, 64), 1, {"all": 233.5}),
        ("Ub", 12288, (64, 1024), 1, {"all*": 215.8}),
        ("Ub", 12287, (64, 1024), 1, {"all*": 275.3}),
        ("Ub", 12288, (64, 1024), 4, {"all": 365.7}),
        ("L1", 12288, (64, 64), 1, {"all": 300.7}),
        ("L1", 12288, (64, 256), 1, {"all": 230.2}),
        ("L1", 12287, (64, 256), 1, {"all*": 438.8}),
        ("L1", 12288, (64, 1024), 4, {"all": 415.0}),
    ]:
        if passes == 1:
            times = extended(functools.partial(_load, memory, cols, tile, 1), 3072, 6144, 12288)
        else:
            times = mix((4, _load(memory, cols // 4, tile, passes, 12288)))
        name = f"load to {memory.upper()}, width {cols}, tile {tile[0]}x{tile[1]}"
        yield from _rows(name + ", 4 times" * (passes > 1), measured, times)
    for memory, cores, rows, us in [("Ub", 48, 128, 328.9), ("L1", 24, 256, 221.3)]:
        plan = fields(6144, 512, rows, 64, 1, 1)
        times = model("memory.asc", f"LoadTo{memory}", cores, halves(6144, 512), plan)
        name = f"load to {memory.upper()}, one matrix for all, tile {rows}x64"
        yield from _rows(name, {"all": us}, times)


def banks() -> Iterator[Row]:
    for name, y_at, z_at, strides, ticks in [
        ("no conflict", 0x10100, 0x20000, (1, 8), 2390),
        ("reads in one bank", 0x4000, 0x10000, (1, 8), 4167),
        ("reads in one group", 0x10000, 0x14100, (1, 8), 4167),
        ("write in step with a read", 0x10100, 0x4000, (1, 8), 2389),
        ("write out of step", 0x10100, 0x4020, (1, 8), 3751),
        ("in place", 0x10100, 0x10100, (1, 8), 2390),
        ("broadcast, repeat stride 1", 0x10100, 0x10100, (0, 1), 3584),
        ("broadcast, repeat stride 8", 0x10100, 0x10100, (0, 8), 2389),
    ]:
        times = model("banks.asc", "AddOnce", 1, y_at, z_at, *strides)
        yield from _rows(f"1000 Adds, {name}", {"V": ticks / 50}, mix((1000, times)))  # 50 MHz.
    pairs_per_core = 8192**2 / (48 * 2 * 144 * 128)
    for pitch, us in [(144, 47.79), (145, 7.133)]:
        times = mix((pairs_per_core, model("banks.asc", "ToStripsTwice", 1, pitch)))
        yield from _rows(f"ND to NZ, strips {pitch} blocks apart", {"V": us}, times)


def scalar() -> Iterator[Row]:
    """The scalar unit's busy time, with sizes that are known at run time and at compile time."""
    for pieces, measured in [(6, {"S*": 228.275}), (3, {"S*": 122.424})]:
        times = model("queues.asc", "Dequantise", 1, *torch.zeros(2, 64 * pieces), 1, pieces)
        name = f"dequantisation with queues, {pieces} pieces a tile"
        yield from _rows(name, measured, mix((8192**2 / (128 * 256) / 24, times)))
    for cores, us in [(1, 231.166), (48, 8.219)]:
        times = _add(1, 4096, (1, 0, 32 << 10, 64 << 10, 96 << 10), 32)
        name = f"add with constant sizes, {cores} core" + "s" * (cores > 1)
        yield from _rows(name, {"S": us}, mix((8192**2 / (32 * 4096) / cores, times)))


def fixpipe() -> Iterator[Row]:
    """8192 x 8192 results of 32 bits over 24 cores, at the pace of one core that is alone."""
    times = model("matmul.asc", "Unload", 1, halves(256, 16), torch.empty(128, 256), 128, 256, 4)
    times = mix((8192**2 / (4 * 128 * 256) / 24, times))
    yield from _rows("int32 products to a workspace", {"FIX": 79.47}, times)


def _square_matmul(size: int) -> Times:
    """A 4 x 6 grid of cores. Past 1536 the depth is cut to that and the stores in proportion, and
    the time of a core's later rows of tiles is taken from its second."""
    depth, tile_rows = 1536, size // 4 // 128
    tensors = halves(size, depth), halves(size, depth), torch.empty(size, size)

    def first(rows: int) -> Times:
        blocks = size // 4, size // 6, 128 * rows
        plan = fields(size, size, depth, *blocks, 128, 256, 256, round(128 * depth / size), 0, 0, 0)
        return model("matmul.asc", "Matmul", 24, *tensors, plan)

    if size == depth:
        return first(tile_rows)
    scale = size / depth
    return mix((scale * (2 - tile_rows), first(1)), (scale * (tile_rows - 1), first(2)))


def matmuls() -> Iterator[Row]:
    for size, us, shares in [
        (1536, 38.8, {"M": 0.545, "MTE2": 0.722}),
        (3072, 206.7, {}),
        (6144, 1506, {"M": 0.867, "MTE1": 0.681, "MTE2": 0.952, "FIX": 0.031}),
        (7680, 3168, {}),
    ]:
        measured = {"all": us} | {pipe: share * us for pipe, share in shares.items()}
        yield from _rows(f"matmul {size} cubed", measured, _square_matmul(size))
    for (m, n, k), (tile_m, tile_n, panel_k), measured in [
        ((1024, 576, 6144), (128, 256, 256), {"all": 72.5}),
        ((1024, 576, 6144), (256, 128, 256), {"all": 48.6}),
        ((20, 6144, 16384), (128, 256, 256), {"all": 181.4}),
        ((20, 6144, 16384), (32, 320, 128), {"all*": 139.6}),
    ]:
        thin = m == 20  # Then b is packed, and the other is the sample that staggers its depth.
        tiles = tile_m, tile_n, tile_m, tile_m, tile_n, panel_k
        plan = fields(m, n, k, *tiles, tile_m // 2, thin, not thin, 1)  # Half: c is 16-bit.
        tensors = halves(m, k), halves(n, k), torch.empty(m, n)
        times = model("matmul.asc", "Matmul", 20, *tensors, plan, cube_cores=20)
        yield from _rows(f"matmul {m}x{n}x{k}, tile {tile_m}x{tile_n}", measured, times)


def _attention(queries: int, keys: int, step_keys: int, steps: int, passes: int) -> Times:
    tensors = halves(queries, 128), *halves(2, keys, 128), torch.empty(queries, 128)
    ring = 8, queries, step_keys
    rings = torch.empty(ring), halves(*ring), torch.empty(8, queries, 128)
    kernel = f"Attention<{step_keys}>"
    return model("attention.asc", kernel, queries // 128, *tensors, *rings, keys, steps, passes)


def attention() -> Iterator[Row]:
    """The timings are of repeated calls, so what is modelled finds its data in L2."""
    slower = 1850 / 1800  # The clock of a 910B2.
    for queries, timings in [
        (128, {2048: 23.4, 4096: 38.3, 8192: 68.8}),
        (512, {4096: 41.5}),
        (2048, {2048: 36.1, 4096: 59.7}),
    ]:
        for keys, us in timings.items():
            once, twice = (_attention(queries, keys, 256, keys // 256, passes) for passes in (1, 2))
            name = f"attention, {queries} queries, {keys} keys"
            yield from _rows(name, {"all": us}, mix((slower, twice), (-slower, once)))
    # Long calls are taken as steps at the pace of the 13th to the 16th, with every core at work.
    for tokens, step_keys, measured in [(8192, 256, {"all": 239}), (131072, 512, {"all*": 48062})]:
        steps = math.ceil(tokens / 128 / 24) * tokens / step_keys
        fewer, more = (_attention(24 * 128, step_keys, step_keys, n, 1) for n in (12, 16))
        times = mix((steps / 4, more), (-steps / 4, fewer))
        yield from _rows(f"attention, {tokens} queries and keys", measured, times)


GROUPS: dict[str, Callable[[], Iterator[Row]]] = {
    group.__name__: group for group in (adds, loads, banks, scalar, fixpipe, matmuls, attention)
}
