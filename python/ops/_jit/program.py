"""`torch-ascend-ops run`: builds a program against the host model, and becomes it."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from . import host, rules, source

_WRAPPED = ("main", "exit", "_exit", "_Exit", "quick_exit")  # See jit/program.h.


def run(arguments: Sequence[str]) -> NoReturn:
    parser = argparse.ArgumentParser(
        prog="torch-ascend-ops run",
        description="Builds an Ascend C program against the host model, and runs it. Exits with "
        "the program's status, and never with 0 after a violation.",
    )
    parser.add_argument("-I", action="append", default=[], metavar="DIR", help="an include folder")
    parser.add_argument("-D", action="append", default=[], metavar="NAME=VALUE", help="a macro")
    parser.add_argument(
        "--allow", action="append", default=[], metavar="RULE", help="a rule that only warns"
    )
    parser.add_argument("file", metavar="FILE.asc", help="with main, its launches and ACL calls")
    parser.add_argument(
        "arguments", nargs=argparse.REMAINDER, metavar="ARGUMENT", help="for the program"
    ).required = False
    options = parser.parse_args(arguments)
    parts = (definition.partition("=") for definition in options.D)
    defines = {name: value if equals else None for name, equals, value in parts}
    try:
        file = source.checked(options.file, options.I, defines)
        epilogue = f'#define ASCEND_SIM_WAIVED_RULES "{rules.waived(options.allow)}"\n'
        link_flags = ["-pie", *(f"-Wl,--wrap={name}" for name in _WRAPPED)]
        program, warnings = host.build(
            file, f"{epilogue}#include <jit/program.h>\n", "program", link_flags
        )
        for warning in warnings:
            print(warning, file=sys.stderr, flush=True)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it.
        os.execv(program, [program, *options.arguments])
    except (OSError, RuntimeError, ValueError) as error:
        sys.exit(str(error))
