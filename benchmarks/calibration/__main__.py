"""Prints the host model's error on published timings. docs/cost-model.md explains the table."""

from __future__ import annotations

import argparse

from ..report import table
from .cases import GROUPS


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calibration", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"of {', '.join(GROUPS)}")
    groups = parser.parse_args().groups or list(GROUPS)
    if unknown := [name for name in groups if name not in GROUPS]:
        parser.error(f"no group is called {unknown[0]!r}; there are {', '.join(GROUPS)}")
    cells = [
        [
            row.kernel,
            row.pipe,
            "fitted" if row.fitted else "",
            f"{row.measured_us:,.1f}",
            f"{row.modelled_us:,.1f}",
            f"{row.modelled_us / row.measured_us - 1:+.0%}",
        ]
        for name in groups
        for row in GROUPS[name]()
    ]
    header = ["kernel", "pipe", "", "measured, µs", "modelled, µs", "error"]
    print(table(header, cells, text_columns=3))


if __name__ == "__main__":
    main()
