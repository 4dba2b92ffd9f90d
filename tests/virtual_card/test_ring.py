"""Ring attention between the two cards, through torch_npu's real process group."""

import re
import subprocess
import sys
from pathlib import Path

from .test_task_queue import pytestmark  # noqa: F401


def test_the_example_runs_over_hccl():
    torchrun = (
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    )
    example = Path(__file__).parents[2] / "examples/ring_attention.py"
    command = *torchrun, "--nproc-per-node=2", example, "--device=npu"
    output = subprocess.check_output(command, text=True, timeout=600)
    assert "2 ranks" in output
    assert float(re.search(r"largest error .*: (\S+)", output)[1]) < 1e-4
