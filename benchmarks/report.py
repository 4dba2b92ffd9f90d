"""Presents results as a Markdown table and a chart."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from .harness import Failure, Modelled, Timing


def timed_table(rows: Sequence[Timing]) -> str:
    columns: dict[str, Callable[[Timing], str]] = {
        "case": lambda row: row.case,
        "peer": lambda row: row.peer + " (fastest)" * row.fastest,
        "ours, µs": lambda row: f"{row.ours_us:,.1f} ±{row.ours_spread / 2:.0%}",
        "peer, µs": lambda row: f"{row.peer_us:,.1f} ±{row.peer_spread / 2:.0%}",
        "ratio": lambda row: f"{row.ratio:.2f}x",
        "ours replayed, µs": lambda row: _cell(row.ours_replayed_us, ",.1f"),
        "modelled, µs": lambda row: _cell(row.modelled_us, ",.1f"),
        "peer replayed, µs": lambda row: _cell(row.peer_replayed_us, ",.1f"),
        "replayed ratio": _replayed_ratio,
        "target": _target,
        "of copy bandwidth": lambda row: _cell(row.copy_share, ".0%"),
        "GFLOP/s": lambda row: _cell(row.tflops and 1000 * row.tflops, ",.0f"),
    }
    return _without_empty_columns(columns, rows, text_columns=2)


def modelled_table(rows: Sequence[Modelled]) -> str:
    columns: dict[str, Callable[[Modelled], str]] = {
        "case": lambda row: row.case,
        "cores": lambda row: str(row.cores),
        "traffic / minimum": lambda row: _cell(row.traffic_over_minimum, ".3f"),
        "modelled cycles": lambda row: f"{row.cycles:,.0f}",
        "cycles / roofline": lambda row: _cell(row.cycles_over_roofline, ".2f"),
        "modelled µs": lambda row: f"{row.microseconds:,.1f}",
        "TB/s": lambda row: _cell(row.terabytes_per_second, ".2f"),
        "of the cubes' peak": lambda row: _cell(row.cube_share, ".0%"),
    }
    return _without_empty_columns(columns, rows, text_columns=1)


def failure_list(failures: Sequence[Failure]) -> str:
    return "\n".join(
        f"- FAILED: {each.case}{f', against {each.peer}' if each.peer else ''}: {each.error}"
        for each in failures
    )


def draw_chart(rows: Sequence[Timing], title: str, path: Path) -> None:
    """A bar from 1x to each ratio, on a log scale so that a loss looks as large as a win."""
    from matplotlib.figure import Figure

    lines = textwrap.wrap(title, 130)
    figure = Figure(figsize=(10, 1.2 + 0.15 * len(lines) + 0.22 * len(rows)), layout="constrained")
    axes = figure.subplots()
    places, ratios = range(len(rows)), [row.ratio for row in rows]
    lows, highs = zip(*(row.ratio_quartiles for row in rows), strict=True)
    colours = ["tab:red" if ratio < 1 else "tab:blue" for ratio in ratios]
    axes.barh(places, [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.hlines(places, lows, highs, color="black", linewidth=1)
    for place, ratio, high in zip(places, ratios, highs, strict=True):
        axes.text(max(1, ratio, high) * 1.03, place, f"{ratio:.2f}x", size=7, va="center")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    shown = [1, *ratios, *lows, *highs]
    axes.set(xlim=(min(shown) / 1.2, max(shown) * 1.5), ylim=(len(rows), -1))
    axes.set_yticks(places, [f"{row.case}, against {row.peer}" for row in rows], size=8)
    axes.set_xlabel("peer's time over ours (red: we lose; line: the middle half of the rounds)")
    figure.suptitle("\n".join(lines), fontsize=8)
    figure.savefig(path)


def _cell(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _replayed_ratio(row: Timing) -> str:
    if row.ours_replayed_us is None or row.peer_replayed_us is None:
        return ""
    return f"{row.peer_replayed_us / row.ours_replayed_us:.2f}x"


def _target(row: Timing) -> str:
    if row.target is None:
        return ""
    return f"{row.target:g}x {'missed' if row.ratio < row.target else 'met'}"


def _without_empty_columns(
    columns: dict[str, Callable[[Any], str]], rows: Sequence[Any], text_columns: int
) -> str:
    shown = {name: cell for name, cell in columns.items() if any(map(cell, rows))}
    cells = [[cell(row) for cell in shown.values()] for row in rows]
    return table(list(shown), cells, text_columns) if rows else ""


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
