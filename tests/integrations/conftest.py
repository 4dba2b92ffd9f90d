import pytest

from torch_ascend_ops import register_transformers_attention


@pytest.fixture(scope="package", autouse=True)
def registered():
    pytest.importorskip("transformers")
    register_transformers_attention()
