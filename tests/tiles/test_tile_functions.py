"""The tile functions, called from somebody else's kernels on the host model."""

from pathlib import Path

import pytest
import torch

from tests.softmax.oracle import assert_within, exp_slack, from_nz, to_nz
from torch_ascend_ops import jit


def load(file, name):
    return jit.load(Path(__file__).with_name(file), name, defines={"ASCEND_OPS_STRICT": 1})


@pytest.mark.parametrize(
    ("layout", "rows", "cols", "valid"),
    [("Nd", 64, 128, 128), ("Nd", 304, 48, 43), ("Nd", 8, 2576, 2571), ("Nz", 128, 128, 100)],
)
def test_a_fused_kernel_keeps_its_state_in_ub(layout, rows, cols, valid):
    scores = (8 * torch.randn(3, rows, cols)).half()
    scores[..., valid:] = torch.nan
    tiles, lse = to_nz(scores) if layout == "Nz" else scores.clone(), torch.empty(rows)

    name = f"ScaledLogSumExp<{rows}, {cols}, {valid}, TileLayout::k{layout}>"
    load("fused_softmax.asc", name).launch(1, tiles, lse, 3)

    scaled = (scores[..., :valid] * 0.25).double()
    torch.testing.assert_close(lse, scaled.logsumexp((0, 2)).float(), rtol=0, atol=2e-6)
    y = (scaled - scaled.amax(-1, keepdim=True).cummax(0).values).exp()
    y = torch.nn.functional.pad(y, (0, cols - valid))
    assert_within(from_nz(tiles) if layout == "Nz" else tiles, y, exp_slack(y), "y")


@pytest.mark.parametrize("sizes", [(16, 256, 250), (300, 24, 17), (3, 504, 504), (1, 8, 1)])
def test_statistics_of_one_tile_share_a_scratch(sizes):
    rows, cols, valid = sizes
    tile, out = torch.randn(rows, cols).round(decimals=1), torch.empty(6, 512)  # With ties.
    tile[:, valid:] = torch.nan

    load("tile_statistics.asc", f"TileStatistics<{rows}, {cols}, {valid}>").launch(1, tile, out)

    x, indices = tile[:, :valid], out.view(torch.int32).long()
    assert torch.equal(out[0, :rows], x.amax(1))
    assert torch.equal(indices[1, :rows], x.argmax(1))
    assert torch.equal(out[2, :valid], x.amax(0))
    assert torch.equal(indices[3, :valid], x.argmax(0))
    assert torch.equal(out[4, :valid], x.amin(0))
    torch.testing.assert_close(out[5, :rows], x.double().square().mean(1).sqrt().float())
