import struct
from pathlib import Path

import pytest
import torch

from tests.support import sim_build
from torch_ascend_ops import sim


@pytest.fixture(scope="session")
def run():
    """Runs a CASE of this folder's kernels. Returns the model's refusal, or None."""
    library = sim_build.load(*sorted(Path(__file__).parent.glob("*.asc")))

    def run(name, source, result, option=0):
        tensors = [source, result, torch.empty(4096, dtype=torch.uint8)]
        arguments = struct.pack("PPPq", *(tensor.data_ptr() for tensor in tensors), option)
        with sim._launching(library, tensors, workspace=True) as chip:
            device = library.device(chip)
            status = getattr(library, f"ascend_ops_{name}")(arguments, device)
        return library.text("ascend_ops_last_error") if status else None

    return run
