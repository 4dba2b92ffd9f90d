"""Prints the host model's error on the timings in MindStudio's wheel, msopmodeling 1.0.9.

Get the wheel with `pip download --no-deps msopmodeling==1.0.9`. Only its tables are read.
docs/cost-model.md explains the figures.
"""

from __future__ import annotations

import argparse
import csv
import functools
import hashlib
import io
import math
import re
import statistics
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from ..report import table
from .replicas import extended, fields, halves, model

SEED = 2201
"""It was fixed before any timing was read. Another seed would put fitted rows among the others."""

FOLDER = "tilesim/tests/st/ops_accuracy/"
_B4 = {"cube_cores": 20, "megahertz": 1650}  # The clock in the wheel's description of a 910B4-1.
_A3 = {"cube_cores": 24, "megahertz": 1800}  # The tables' own cycles over their times.
ELEMENTWISE_FILES = {
    "eng_ops_classic/add/add_zhanlu_profiling_910B4_1.csv": _B4,
    "eng_ops_classic/mul/mul_zhanlu_profiling_910B4_1.csv": _B4,
    "theo_ops/cast/dtypecast_dpsk-v4-a3_zhanlu_profiling_910B1.csv": _A3,
}
_WHOLE_MULTIPLY_ADDS = 6e9  # Larger products are extended from their first tiles.

Record = dict[str, str]
Card = dict[str, int]


@dataclass(frozen=True)
class Case:
    """The calls of one operator with the same shapes, types and number of blocks."""

    name: str
    held_out: bool
    measured_us: float  # Their median.
    modelled_us: Callable[[], float]


def is_held_out(input_shapes: str) -> bool:
    """Half of all shapes, whatever their operator, so that no fitted row has a twin there."""
    return hashlib.sha256(f"{SEED}:{_numbers(input_shapes)}".encode()).digest()[0] % 2 == 1


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))


def _shapes(text: str) -> list[tuple[int, ...]]:
    return [_numbers(shape) for shape in re.findall(r"\[[^][]*\]", text)]


def _element_bytes(types: str) -> int:
    name = re.findall(r"torch\.(\w+)", types)[0]
    dtype: torch.dtype = getattr(torch, name)
    return dtype.itemsize


def _groups(
    wheel: zipfile.ZipFile, file: str, keys: list[str], time: str
) -> Iterator[tuple[Record, float]]:
    """One record of those that agree in `keys`, and the median of their times."""
    groups = defaultdict(list)
    for record in csv.DictReader(io.StringIO(wheel.read(FOLDER + file).decode("utf-8-sig"))):
        groups[tuple(record[key] for key in keys)].append(record)
    for records in groups.values():
        yield records[0], statistics.median(float(record[time]) for record in records)


def _calls(
    wheel: zipfile.ZipFile,
    files: dict[str, Card],
    replica: Callable[[Record, Card], Callable[[], float] | None],
) -> Iterator[Case]:
    keys = ["inputs_shape", "inputs_dtype", "outputs_shape", "outputs_dtype", "block_dim"]
    for file, card in files.items():
        for record, us in _groups(wheel, file, keys, "profiling_time"):
            if modelled := replica(record, card):
                shapes = " ".join("x".join(map(str, s)) for s in _shapes(record["inputs_shape"]))
                name = f"{Path(file).parent.name} {shapes}, {record['block_dim']} blocks"
                yield Case(name, is_held_out(record["inputs_shape"]), us, modelled)


def _elementwise(record: Record, card: Card) -> Callable[[], float] | None:
    """None for a call that broadcasts, whose tiling cannot be guessed."""
    sizes = [math.prod(shape) for shape in _shapes(record["inputs_shape"])]
    if len(set(sizes)) > 1:
        return None
    widths = _element_bytes(record["inputs_dtype"]), _element_bytes(record["outputs_dtype"])

    def run() -> float:
        x, y, z = (torch.zeros(sizes[0] * max(widths), dtype=torch.uint8) for _ in range(3))
        args = x, y, z, sizes[0], len(sizes), *widths
        return model("queues.asc", "Elementwise", int(record["block_dim"]), *args, **card)["all"]

    return run


def _matmul(record: Record, card: Card) -> Callable[[], float] | None:
    """The tables have no tilings. This takes 128 x 256, or less if blocks would be left idle.

    None for a depth that is no multiple of 128, and for types of other than 16 bits.
    """
    m, n = _shapes(record["outputs_shape"])[0]
    k, blocks = math.prod(_shapes(record["inputs_shape"])[0]) // m, int(record["block_dim"])
    if k % 128 or _element_bytes(record["inputs_dtype"]) != 2:
        return None
    n = math.ceil(n / 16) * 16
    tile_m = min(128, math.ceil(m / 16) * 16)
    down = math.ceil(m / tile_m)
    tile_n = min(256, math.ceil(n / max(1, blocks // down) / 16) * 16)
    panel_k = 128 if k % 256 else 256

    def columns(count: int) -> dict[str, float]:
        stored_m = math.ceil(min(m, tile_m) / 2)  # The result has 16 bits.
        tiles = tile_m, tile_n, tile_m, tile_m, tile_n, panel_k
        plan = fields(m, count, k, *tiles, stored_m, 0, 1, 1)
        tensors = halves(m, k), halves(count, k), torch.empty(m, count)
        return model("matmul.asc", "Matmul", blocks, *tensors, plan, **card)

    def run() -> float:
        # So many columns keep every block equally busy.
        step = tile_n * blocks // math.gcd(blocks, down)
        if m * n * k <= _WHOLE_MULTIPLY_ADDS or n <= 3 * step:
            return columns(n)["all"]
        return extended(columns, step, 2 * step, n)["all"]

    return run


def elementwise(wheel: zipfile.ZipFile) -> Iterator[Case]:
    return _calls(wheel, ELEMENTWISE_FILES, _elementwise)


def matmul(wheel: zipfile.ZipFile) -> Iterator[Case]:
    files = {f"eng_ops_classic/matmul/matmulv{v}_zhanlu_profiling_910B4_1.csv": _B4 for v in (2, 3)}
    return _calls(wheel, files, _matmul)


def _fixpipe(rows: int, results: float) -> float:
    """The busy time of one core that writes so many 32-bit results, in tiles 256 wide."""
    m = min(128, math.ceil(rows / 16) * 16)
    args = halves(256, 16), torch.empty(m, 256), m, 256, 4
    return model("matmul.asc", "Unload", 1, *args, **_A3)["FIX"] * results / (4 * m * 256)


def fixpipe(wheel: zipfile.ZipFile) -> Iterator[Case]:
    """Quantised matmuls, where they pass their int32 products to the vector cores."""
    file = "eng_ops_classic/quant_batch_matmul/qbmm_dsv4_multi_batch.csv"
    keys = ["Input Shapes", "Output Shapes", "Block Dim"]
    for record, us in _groups(wheel, file, keys, "aic_fixpipe_time(us)"):
        if float(record["aiv_time(us)"]):
            (m, n), blocks = _numbers(record["Output Shapes"]), int(record["Block Dim"])
            modelled = functools.partial(_fixpipe, m, m * n / blocks)
            name = f"{m}x{_numbers(record['Input Shapes'])[1]} to {m}x{n}, {blocks} blocks"
            yield Case(name, is_held_out(record["Input Shapes"]), us, modelled)


FAMILIES = {family.__name__: family for family in (elementwise, matmul, fixpipe)}


def _summary(errors: list[float]) -> list[str]:
    return [
        str(len(errors)),
        f"{statistics.median(map(abs, errors)):.0%}",
        str(sum(abs(error) <= 0.15 for error in errors)),
        f"{min(errors):+.0%} to {max(errors):+.0%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("--family", choices=FAMILIES, action="append", help="default: all")
    parser.add_argument("--held-out", action="store_true", help="the half that is not for fitting")
    options = parser.parse_args()
    if not zipfile.is_zipfile(options.wheel):
        parser.error(f"{options.wheel} is not a wheel")
    rows, errors = [], defaultdict(list)
    with zipfile.ZipFile(options.wheel) as wheel:
        if not any(name.startswith(FOLDER) for name in wheel.namelist()):
            parser.error(f"{options.wheel} is not msopmodeling 1.0.9: it has no {FOLDER}")
        cases = [
            (name, case) for name in options.family or FAMILIES for case in FAMILIES[name](wheel)
        ]
    for family, case in sorted(cases, key=lambda each: (each[0], each[1].measured_us)):
        if case.held_out == options.held_out:
            us = case.modelled_us()
            error = us / case.measured_us - 1
            rows.append([case.name, f"{case.measured_us:,.2f}", f"{us:,.2f}", f"{error:+.0%}"])
            errors[family].append(error)
            errors["all"].append(error)
    print(
        table(["call", "measured, µs", "modelled, µs", "error"], rows, text_columns=1), end="\n\n"
    )
    header = ["family", "cases", "median error", "within 15%", "range"]
    print(table(header, [[name, *_summary(each)] for name, each in errors.items()], text_columns=1))


if __name__ == "__main__":
    main()
