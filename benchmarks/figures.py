"""Draws the pictures of docs/variants.md: the catalogue's masks, and a run's speeds.

python -m benchmarks variant
python -m benchmarks.figures build/benchmarks/cpu-<its date>.json
"""

from __future__ import annotations

import argparse
import json
import math
from pathlib import Path

import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from torch import Tensor

from .catalogue import CATALOGUE, Variant
from .harness import Timing
from .report import draw_chart
from .variants import COMPILED

_TOKENS, _COLUMNS = 512, 6


def scores(variant: Variant, score: Tensor) -> Tensor:
    """What the first head's mods make of `score`, with NaN where a key is hidden."""
    place, first = torch.arange(_TOKENS), torch.tensor(0)
    indices = first, first, place[:, None], place
    score = variant.score_mod(score, *indices) if variant.score_mod else score
    return score.where(variant.mask_mod(*indices), math.nan) if variant.mask_mod else score


def draw_masks(path: Path) -> None:
    torch.manual_seed(0)
    rows = math.ceil(len(CATALOGUE) / _COLUMNS)
    figure = Figure(figsize=(10, 1.9 * rows + 0.3), layout="constrained")
    grid = list(figure.subplots(rows, _COLUMNS).flat)
    colours = colormaps["viridis"].with_extremes(bad="whitesmoke")
    for axes in grid:
        axes.set_axis_off()
    for axes, (name, make) in zip(grid, CATALOGUE.items(), strict=False):
        shown = scores(make(_TOKENS, 8, "cpu"), torch.zeros(_TOKENS, _TOKENS))
        axes.imshow(shown, colours, interpolation="nearest")
        axes.set_title(name, size=9)
    note = (
        f"{_TOKENS} queries down and keys across. Grey is hidden, and a lighter colour adds more."
    )
    figure.supxlabel(note, size=9)
    figure.savefig(path, dpi=110)


def draw_speeds(results: Path, path: Path) -> None:
    run = json.loads(results.read_text())
    rows = [Timing(**row) for row in run["results"] if row["peer"] == COMPILED]
    if not rows:
        raise SystemExit(f"{results} has no variant; run `python -m benchmarks variant`")
    about = run["conditions"]
    draw_chart(rows, f"{about['device']}, torch {about['torch']}", path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.figures", description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON file of a run on the CPU")
    parser.add_argument("--out", type=Path, default=Path("docs/images"), help="the folder")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    draw_speeds(options.results, options.out / "variant-speeds.png")
    draw_masks(options.out / "variant-masks.png")
