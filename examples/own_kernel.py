"""An Ascend C kernel of one's own as a torch op: checked against torch, timed, and then broken.

python examples/own_kernel.py                 # on the host model; writes timeline.json
python examples/own_kernel.py --device npu
"""

import argparse
import functools
import math
from pathlib import Path

import torch
from torch import Tensor

from torch_ascend_ops import jit, sim

SOURCE = Path(__file__).with_name("masked_softmax.asc")
BLOCKS = 40  # The vector cores of the smallest Atlas A2.


@functools.cache
def kernel(cols: int) -> jit.Kernel:
    return jit.load(SOURCE, f"MaskedSoftmax<{cols}>")


@torch.library.custom_op("example::masked_softmax", mutates_args=())
def masked_softmax(x: Tensor, mask: Tensor, scale: float) -> Tensor:
    """softmax(scale * x + mask) along the last axis, in float32."""
    x, mask = x.contiguous(), mask.expand_as(x).contiguous()
    y = torch.empty_like(x)
    kernel(x.size(-1)).launch(BLOCKS, x, mask, y, math.prod(x.shape[:-1]), scale)
    return y


@masked_softmax.register_fake
def _(x: Tensor, mask: Tensor, scale: float) -> Tensor:
    return x.new_empty(x.shape)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    x = torch.randn(12, 125, 128)
    causal = torch.full((125, 128), -math.inf).triu(4)

    y = torch.ops.example.masked_softmax(x.to(device), causal.to(device), 0.125).cpu()
    error = (y - torch.softmax(0.125 * x.double() + causal, -1)).abs().max()
    print(f"largest error against float64: {error:.1e}")

    with sim.record(trace="timeline.json") as launches:
        masked_softmax(x, causal, 0.125)
    print(f"{launches[0].cycles} modelled cycles; by pipe: {launches[0].pipe_cycles}")
    print("open timeline.json in Perfetto to see every instruction")

    racy = jit.load(SOURCE, "MaskedSoftmax<128>", defines={"PLANT_RACE": 1})
    try:
        racy.launch(BLOCKS, x, torch.zeros_like(x), y, 12 * 125, 0.125)
    except RuntimeError as violation:
        print(f"with the planted race: {violation}")


if __name__ == "__main__":
    main()
