"""The tile functions, called from somebody else's kernels on the host model."""

import ctypes
from pathlib import Path

import pytest
import torch

from tests.softmax.oracle import assert_within, exp_slack, from_nz, to_nz
from tests.support import sim_build
from torch_ascend_ops import sim


@pytest.fixture(scope="module")
def launch():
    library = sim_build.load(*sorted(Path(__file__).parent.glob("*.asc")))

    def launch(name, tensors, *numbers):
        with sim._launching(library, tensors):
            pointers = (ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors)
            status = getattr(library, name)(*pointers, *numbers)
        assert status == 0, library.text("ascend_ops_last_error")

    return launch


@pytest.mark.parametrize(
    "name", ["nd_64_128_128", "nd_304_48_43", "nd_8_2576_2571", "nz_128_128_100"]
)
def test_a_fused_kernel_keeps_its_state_in_ub(launch, name):
    layout, *sizes = name.split("_")
    rows, cols, valid = map(int, sizes)
    scores = (8 * torch.randn(3, rows, cols)).half()
    scores[..., valid:] = torch.nan
    tiles, lse = to_nz(scores) if layout == "nz" else scores.clone(), torch.empty(rows)

    launch(name, [tiles, lse], 3)

    scaled = (scores[..., :valid] * 0.25).double()
    torch.testing.assert_close(lse, scaled.logsumexp((0, 2)).float(), rtol=0, atol=2e-6)
    y = (scaled - scaled.amax(-1, keepdim=True).cummax(0).values).exp()
    y = torch.nn.functional.pad(y, (0, cols - valid))
    assert_within(from_nz(tiles) if layout == "nz" else tiles, y, exp_slack(y), "y")


@pytest.mark.parametrize("sizes", [(16, 256, 250), (300, 24, 17), (3, 504, 504), (1, 8, 1)])
def test_statistics_of_one_tile_share_a_scratch(launch, sizes):
    rows, cols, valid = sizes
    tile, out = torch.randn(rows, cols).round(decimals=1), torch.empty(6, 512)  # With ties.
    tile[:, valid:] = torch.nan

    launch(f"tile_{rows}_{cols}_{valid}", [tile, out])

    x, indices = tile[:, :valid], out.view(torch.int32).long()
    assert torch.equal(out[0, :rows], x.amax(1))
    assert torch.equal(indices[1, :rows], x.argmax(1))
    assert torch.equal(out[2, :valid], x.amax(0))
    assert torch.equal(indices[3, :valid], x.argmax(0))
    assert torch.equal(out[4, :valid], x.amin(0))
    torch.testing.assert_close(out[5, :rows], x.double().square().mean(1).sqrt().float())
