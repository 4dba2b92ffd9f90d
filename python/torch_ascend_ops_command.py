"""The console script `torch-ascend-ops`. It lies outside the package, which imports torch."""

import importlib.util
import runpy
import sys


def main() -> None:
    if sys.argv[1:2] != ["run"]:
        runpy.run_module("torch_ascend_ops", run_name="__main__")
        return
    # A program needs no torch, whose import takes longer than most programs do. So the package
    # is entered without running its __init__.py.
    spec = importlib.util.find_spec("torch_ascend_ops")
    assert spec is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    importlib.import_module("torch_ascend_ops._jit.program").run(sys.argv[2:])
