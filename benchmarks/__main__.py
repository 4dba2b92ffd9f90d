"""Times every op beside its peers, interleaved, after checking that their results agree.

Times are medians, with half the interquartile range. A ratio is the peer's time over ours.
A case that fails is reported, the rest still run, and the exit status is 1.
"""

from __future__ import annotations

import argparse
import dataclasses
import importlib
import importlib.util
import json
import re
import sys
from collections.abc import Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import torch

from torch_ascend_ops._runtime import npu

from . import conditions, harness, report

# The modules of this package that have a list CASES.
OPS = (
    "calls",
    "softmax",
    "argmax",
    "reduce",
    "pows",
    "sparse",
    "attention",
    "serving",
    "documents",
    "variants",
    "generate",
    "activate",
)


def main(argv: Sequence[str] | None = None) -> int:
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
        return 0
    if args.threads < 1:
        parser.error(f"--threads must be at least 1, got {args.threads}")
    if kind == "npu":
        index = torch.device(args.device).index or 0
        if index not in npu.cards():
            parser.error(
                f"there is no npu:{index}; `python -m torch_ascend_ops` shows what is here"
            )
        npu.torch_npu().npu.set_device(index)
    torch.set_num_threads(args.threads)
    return _run(cases, args.device, args.seconds, args.smoke, _new_file(args.out, kind))


def _run(cases: list[harness.Case], device: str, seconds: float, smoke: bool, path: Path) -> int:
    """Saves after every case, so that a crash or Ctrl-C loses only that case."""
    about, meter = conditions.describe(device), conditions.LoadMeter()
    if smoke:
        about["smoke test"] = (
            "the inputs are smaller than the names say, and the times mean nothing"
        )
    rows: list[Any] = []
    failures: list[harness.Failure] = []
    for number, case in enumerate(cases, 1):
        print(f"[{number}/{len(cases)}] {case.name}", file=sys.stderr, flush=True)
        for outcome in _attempt(case, device, seconds, smoke):
            (failures if isinstance(outcome, harness.Failure) else rows).append(outcome)
        if device != "sim" and (warning := meter.warning()):
            if "warning" not in about:
                print(f"warning: {warning}", file=sys.stderr)
            about["warning"] = warning
        saved = {"conditions": about, "results": rows, "failures": failures}
        path.write_text(json.dumps(saved, indent=1, default=dataclasses.asdict))

    title = ", ".join(f"{key}: {value}" for key, value in about.items())
    table = (report.modelled_table if device == "sim" else report.timed_table)(rows)
    text = "\n\n".join(filter(None, (title, table, report.failure_list(failures))))
    print(text)
    path.with_suffix(".md").write_text(f"{text}\n", encoding="utf-8")
    if device != "sim" and rows:
        if importlib.util.find_spec("matplotlib"):
            failed = f"; {len(failures)} FAILED and not shown" if failures else ""
            report.draw_chart(rows, title + failed, path.with_suffix(".svg"))
        else:
            print("no chart without matplotlib: pip install '.[bench]'", file=sys.stderr)
    print(f"written to {path.with_suffix('.*')}", file=sys.stderr)
    return 1 if failures else 0


def _attempt(case: harness.Case, device: str, seconds: float, smoke: bool) -> Sequence[object]:
    if smoke and case.prepare_small:
        case = dataclasses.replace(case, prepare=case.prepare_small)
    try:
        if device == "sim":
            return [harness.model(case)]
        return harness.measure(case, torch.device(device), seconds, smoke)
    except Exception as error:  # Whatever it is belongs in the report.
        return [harness.Failure.of(case, None, error)]


def _new_file(folder: Path, kind: str) -> Path:
    """Claims a name that no other run has."""
    folder.mkdir(parents=True, exist_ok=True)
    moment = datetime.now()
    while True:
        path = folder / f"{kind}-{moment:%Y%m%d-%H%M%S}.json"
        try:
            path.touch(exist_ok=False)
            return path
        except FileExistsError:
            moment += timedelta(seconds=1)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("filter", nargs="*", help="run the cases whose names have all these words")
    add("--device", default="cpu", help="cpu (default), npu, npu:1, or sim for modelled figures")
    add("--threads", type=int, default=2, help="default: 2, for which the targets are set")
    add("--seconds", type=float, default=2.0, help="of timing per case (default: 2)")
    add("--smoke", action="store_true", help="only check that the cases run, on small inputs")
    add("--out", type=Path, default=Path("build/benchmarks"), help="folder for the results")
    add("--list", action="store_true", help="print the names of the cases and stop")
    return parser


def _starts_a_word(word: str, name: str) -> bool:
    """So that "max" finds reduce_max but not softmax, and "float16" not bfloat16."""
    return re.search(rf"(?<![a-z0-9]){re.escape(word)}", name) is not None


if __name__ == "__main__":
    harness.keep_freed_memory()
    sys.exit(main())
