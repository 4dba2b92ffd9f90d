import re
from pathlib import Path

import pytest

from torch_ascend_ops import jit
from torch_ascend_ops._jit import source

KERNELS = Path(__file__).with_name("kernels.asc")


def place(comment, file=KERNELS):
    """The "file:line:" of the line that ends with this comment, as a pattern."""
    lines = enumerate(file.read_text().splitlines(), 1)
    (number,) = (number for number, line in lines if line.endswith(f"// {comment}"))
    return re.escape(f"{file}:{number}:")


@pytest.fixture(scope="session")
def kernels():
    """What jit.load gives for each kernel of kernels.asc, from one build."""
    names = re.findall(r"__global__.*? ([A-Z]\w+)\(", KERNELS.read_text())
    return jit._load_all(source.checked(KERNELS, (), None), names)
