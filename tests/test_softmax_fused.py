"""The tile function, called from somebody else's kernel on the host model."""

import ctypes
from pathlib import Path

import pytest
import torch

from torch_ascend_ops import sim

from . import sim_build
from .softmax_oracle import assert_within, exp_slack, from_nz, to_nz


@pytest.fixture(scope="module")
def library():
    return sim_build.load(Path(__file__).parent / "kernels/fused_softmax.asc")


@pytest.mark.parametrize(
    "name", ["nd_64_128_128", "nd_304_48_43", "nd_8_2576_2571", "nz_128_128_100"]
)
def test_a_fused_kernel_keeps_its_state_in_ub(library, name):
    layout, *sizes = name.split("_")
    rows, cols, valid = map(int, sizes)
    scores = (8 * torch.randn(3, rows, cols)).half()
    scores[..., valid:] = torch.nan
    tiles, lse = to_nz(scores) if layout == "nz" else scores.clone(), torch.empty(rows)

    with sim._launching(library, [tiles, lse]):
        status = getattr(library, name)(*(ctypes.c_void_p(t.data_ptr()) for t in (tiles, lse)), 3)
    assert status == 0, library.text("ascend_ops_last_error")

    scaled = (scores[..., :valid] * 0.25).double()
    torch.testing.assert_close(lse, scaled.logsumexp((0, 2)).float(), rtol=0, atol=2e-6)
    y = (scaled - scaled.amax(-1, keepdim=True).cummax(0).values).exp()
    y = torch.nn.functional.pad(y, (0, cols - valid))
    assert_within(from_nz(tiles) if layout == "nz" else tiles, y, exp_slack(y), "y")
