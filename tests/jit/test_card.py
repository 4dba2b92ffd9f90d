"""Kernel.launch on NPU tensors."""

import pytest
import torch

from torch_ascend_ops import jit
from torch_ascend_ops._runtime import npu

from .conftest import KERNELS
from .test_launch import echo_arguments

pytestmark = pytest.mark.backends("npu")

FILL = """#include "kernel_operator.h"
#ifdef NEVER
#include "unused.h"
#endif
__global__ __vector__ void Fill(__gm__ float* out) {
  *out = 5;
  AscendC::GlobalTensor<float> line;
  line.SetGlobalBuffer(out);
  AscendC::DataCacheCleanAndInvalid<float, AscendC::CacheLine::SINGLE_CACHE_LINE>(line);
}
"""


def test_every_kind_of_argument_arrives(device):
    out, *arguments = echo_arguments()
    on_card = out.view(torch.int64).to(device)
    jit.load(KERNELS, "Echo").launch(1, on_card.view(torch.float64), *arguments)
    assert on_card.cpu().view(torch.float64).tolist() == [*arguments[:8], 0.25, 3, 2**33, 1, 1]


def test_launches_keep_their_place_among_torchs_ops(device):
    kernel = jit.load(KERNELS, "Add")
    x = torch.zeros(100, 64, device=device)
    side = torch.npu.Stream(device)
    side.wait_stream(torch.npu.current_stream(device))
    with torch.npu.stream(side):
        for term in (1, 2):
            kernel.launch(100, x.add_(1), x, term)
        result = x.cpu()
    assert (result == 49).all()

    with pytest.raises(ValueError, match="must share a device"):
        kernel.launch(1, x, torch.zeros(64), 1)
    with pytest.raises(ValueError, match="private format"):
        kernel.launch(1, x, npu.in_fractal_format(x), 1)


def test_bisheng_flags_reach_the_cards_build(device, tmp_path, monkeypatch):
    (tmp_path / "fill.asc").write_text("#ifndef N\n#define N 5\n#endif\n" + FILL.replace("5", "N"))
    for value in (6, 7):
        monkeypatch.setenv("BISHENG_FLAGS", f"'-DN=({value} + 0)'")
        out = torch.zeros(1, device=device)
        jit.load(tmp_path / "fill.asc", "Fill").launch(1, out)
        assert out.item() == value


def test_the_cards_build_follows_the_files(device, tmp_path, monkeypatch):
    cache, folder = tmp_path / "cache", tmp_path / 'a "b" c'
    monkeypatch.setenv("TORCH_ASCEND_OPS_CACHE", str(cache))
    folder.mkdir()
    (folder / "fill.asc").write_text(FILL)
    for text in ("", "", "// bisheng might have read this."):
        (folder / "unused.h").write_text(text)
        out = torch.zeros(1, device=device)
        jit.load(folder / "fill.asc", "Fill").launch(1, out)
        assert out.item() == 5
    assert len(list(cache.glob("*-card.so"))) == 2

    stale = jit.load(folder / "fill.asc", "Fill")
    (folder / "fill.asc").write_text(FILL.replace("5", "6"))
    with pytest.raises(RuntimeError, match=r"has changed since jit\.load"):
        stale.launch(1, out)
