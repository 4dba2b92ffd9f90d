import functools
import re
from pathlib import Path

import pytest
import torch

from torch_ascend_ops import jit
from torch_ascend_ops._jit import parameters, source
from torch_ascend_ops._runtime.host_model import current_chip

CASES = {
    path: re.findall(r"^\w*CASE\w*\((\w+)", path.read_text(), re.MULTILINE)
    for path in Path(__file__).parent.glob("*.asc")
}
FILES = {name: path for path, names in CASES.items() for name in names}


@functools.cache
def kernels(path, strict):
    """What jit.load gives for each case of a file, from one build."""
    return jit._load_all(source.checked(path, (), {"ASCEND_OPS_STRICT": strict}), CASES[path])


@pytest.fixture(scope="session")
def run():
    """Runs a CASE of this folder's kernels. Returns the model's refusal, or None.

    Unless `strict`, the kernel has credit for bisheng's barriers, as a user's has.
    """

    def run(name, source, result, option=0, *, strict=True):
        kernel = kernels(FILES[name], strict)[name]
        blocks_of = getattr(kernel._library, f"ascend_ops_blocks_of_{name}")
        blocks = blocks_of(bool(option), current_chip().cores)
        tensors = [source, result, torch.empty(4096, dtype=torch.uint8)]
        packed = parameters.pack(name, kernel._parameters, blocks, [*tensors, option])
        try:
            kernel._on_model(packed, tensors, workspace=True)  # As our ops' is, it is undefined.
        except RuntimeError as refusal:
            return str(refusal)
        return None

    return run
