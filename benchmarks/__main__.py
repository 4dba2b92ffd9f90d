"""Times every op beside its peers, interleaved, after checking that their results agree.

Times are medians, with half the interquartile range. A ratio is the peer's time over ours.
"""

from __future__ import annotations

import argparse
import dataclasses
import importlib
import importlib.util
import json
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from . import harness, report

# The modules of this package that have a list CASES.
OPS = ("softmax", "argmax", "reduce", "pows", "sparse", "attention")


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    kind = args.device.partition(":")[0]
    cases = [
        case
        for op in OPS
        for case in importlib.import_module(f"benchmarks.{op}").CASES
        if kind in case.devices and all(_starts_a_word(word, case.name) for word in args.filter)
    ]
    if not cases:
        parser.error(f"no case for --device {args.device} matches {args.filter}; see --list")
    if args.list:
        print("\n".join(case.name for case in cases))
        return
    if args.threads < 1:
        parser.error(f"--threads must be at least 1, got {args.threads}")
    for package, extra, needed in (
        ("matplotlib", "bench", kind != "sim"),
        ("torch_npu", "npu", kind == "npu"),
    ):
        if needed and importlib.util.find_spec(package) is None:
            parser.error(f"--device {args.device} needs {package}: pip install '.[{extra}]'")
    if kind == "npu":
        importlib.import_module("torch_npu").npu.set_device(torch.device(args.device).index or 0)
    args.out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(args.threads)
    _run(cases, args.device, args.seconds, args.out / kind)


def _run(cases: list[harness.Case], device: str, seconds: float, stem: Path) -> None:
    rows: Sequence[harness.Timing | harness.Modelled]
    if device == "sim":
        rows = modelled = [harness.model(case) for case in _with_progress(cases)]
        table = report.modelled_table(modelled)
    else:
        rows = timed = [
            row
            for case in _with_progress(cases)
            for row in harness.measure(case, torch.device(device), seconds)
        ]
        table = report.timed_table(timed)
    conditions = report.conditions(device)
    title = ", ".join(f"{key}: {value}" for key, value in conditions.items())
    print(f"{title}\n\n{table}")
    results = {"conditions": conditions, "results": [dataclasses.asdict(row) for row in rows]}
    stem.with_suffix(".json").write_text(json.dumps(results, indent=1))
    if device != "sim":
        report.draw_chart(timed, title, stem.with_suffix(".svg"))
    print(f"written to {stem}.*", file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("filter", nargs="*", help="run the cases whose names have all these words")
    add("--device", default="cpu", help="cpu (default), npu, npu:1, or sim for modelled figures")
    add("--threads", type=int, default=2, help="default: 2, for which the targets are set")
    add("--seconds", type=float, default=2.0, help="of timing per case (default: 2)")
    add("--out", type=Path, default=Path("build/benchmarks"), help="folder for the JSON and chart")
    add("--list", action="store_true", help="print the names of the cases and stop")
    return parser


def _starts_a_word(word: str, name: str) -> bool:
    """So that "max" finds reduce_max but not softmax, and "float16" not bfloat16."""
    return re.search(rf"(?<![a-z0-9]){re.escape(word)}", name) is not None


def _with_progress(cases: list[harness.Case]) -> Iterator[harness.Case]:
    for number, case in enumerate(cases, 1):
        print(f"[{number}/{len(cases)}] {case.name}", file=sys.stderr, flush=True)
        yield case


if __name__ == "__main__":
    harness.keep_freed_memory()
    main()
