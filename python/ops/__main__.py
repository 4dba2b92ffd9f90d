"""The command `torch-ascend-ops` describes the installation; `... selftest` also checks it."""

from __future__ import annotations

import argparse
import sys

from ._diagnostics import installation, selftest
from ._jit import program


def _main() -> int:
    if sys.argv[1:2] == ["run"]:
        program.run(sys.argv[2:])
    parser = argparse.ArgumentParser(
        prog="torch-ascend-ops",
        description="Prints versions, the backends that are built, and why any is missing.",
    )
    parser.add_argument(
        "command",
        nargs="?",
        choices=["selftest", "run"],
        help="selftest also checks every op against float64, on every backend and card present; "
        "run builds and runs an Ascend C program on the host model (see run --help)",
    )
    command = parser.parse_args().command
    print(installation.describe(), flush=True)
    return 0 if command is None or selftest.run() else 1


if __name__ == "__main__":
    sys.exit(_main())
