"""Presents results as a Markdown table and a chart, with the conditions they were taken under."""

from __future__ import annotations

import platform
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

import torch_ascend_ops
from torch_ascend_ops._runtime import libraries

from .harness import Modelled, Timing


def conditions(device: str) -> dict[str, str | int]:
    versions = {"torch": str(torch.__version__), "numpy": np.__version__}
    if device == "sim":
        return {"device": "the host model; every figure is modelled, none measured", **versions}
    if device != "cpu":
        return {"device": torch.get_device_module(device).get_device_name(device), **versions}
    backend = torch_ascend_ops.backend_for(torch.empty(0))
    if backend == "cpu":
        backend += f" ({libraries.loaded['cpu'].text('ascend_ops_cpu_isa')})"
    threads = torch.get_num_threads()
    return {"device": _processor(), "backend": backend, "threads": threads, **versions}


def timed_table(rows: Sequence[Timing]) -> str:
    header = ["case", "peer", "ours, µs", "peer, µs", "ratio", "target", "of copy bandwidth"]
    cells = [
        [
            row.case,
            row.peer,
            f"{row.ours_us:,.1f} ±{row.ours_spread / 2:.0%}",
            f"{row.peer_us:,.1f} ±{row.peer_spread / 2:.0%}",
            f"{row.ratio:.2f}x",
            "" if row.target is None else f"{row.target:g}x {'missed' if _missed(row) else 'met'}",
            "" if row.copy_share is None else f"{row.copy_share:.0%}",
        ]
        for row in rows
    ]
    return table(header, cells, text_columns=2)


def modelled_table(rows: Sequence[Modelled]) -> str:
    header = ["case", "cores", "traffic / minimum", "modelled cycles", "cycles / roofline"]
    cells = [
        [
            row.case,
            str(row.cores),
            "" if row.traffic_over_minimum is None else f"{row.traffic_over_minimum:.3f}",
            f"{row.cycles:,.0f}",
            f"{row.cycles_over_roofline:.2f}",
        ]
        for row in rows
    ]
    return table(header, cells, text_columns=1)


def draw_chart(rows: Sequence[Timing], title: str, path: Path) -> None:
    """A bar from 1x to each ratio, on a log scale so that a loss looks as large as a win."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 1.4 + 0.22 * len(rows)), layout="constrained")
    axes = figure.subplots()
    ratios = [row.ratio for row in rows]
    colours = ["tab:red" if _missed(row) else "tab:blue" for row in rows]
    bars = axes.barh(range(len(rows)), [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.2f}x" for ratio in ratios], padding=3, fontsize=7)
    aims = {i: row.target for i, row in enumerate(rows) if row.target is not None}
    axes.scatter(list(aims.values()), list(aims), marker="|", color="black", zorder=3)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    shown = [1, *ratios, *aims.values()]
    axes.set(xlim=(min(shown) / 1.5, max(shown) * 1.5), ylim=(len(rows), -1))
    axes.set_yticks(range(len(rows)), [f"{row.case}, against {row.peer}" for row in rows], size=8)
    axes.set_xlabel("peer's time over ours (tick: target; red: missed)")
    figure.suptitle(title, fontsize=9)
    figure.savefig(path)


def _missed(row: Timing) -> bool:
    return row.target is not None and row.ratio < row.target


def table(header: list[str], cells: list[list[str]], text_columns: int) -> str:
    widths = [max(map(len, column)) for column in zip(header, *cells, strict=True)]
    rule = ["-" * (w - 1) + ("-" if i < text_columns else ":") for i, w in enumerate(widths)]

    def line(row: list[str]) -> str:
        padded = (
            cell.ljust(widths[i]) if i < text_columns else cell.rjust(widths[i])
            for i, cell in enumerate(row)
        )
        return f"| {' | '.join(padded)} |"

    return "\n".join(map(line, [header, rule, *cells]))


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return name[1] if name else platform.machine()
