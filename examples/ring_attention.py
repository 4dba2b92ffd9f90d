"""Causal attention over a sequence that is split across ranks, forward and backward.

torchrun --standalone --nproc-per-node 2 examples/ring_attention.py
torchrun --standalone --nproc-per-node 8 examples/ring_attention.py --device npu
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F

import torch_ascend_ops

TRANSPORTS = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}
TOKENS_PER_RANK = 512


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu", choices=TRANSPORTS)
    device = parser.parse_args().device
    if device != "cpu":
        torch.get_device_module(device).set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(TRANSPORTS[device])
    rank, ranks = dist.get_rank(), dist.get_world_size()

    # Every rank makes the whole sequence only to check its slice. A model would hold just that.
    torch.manual_seed(0)
    whole = torch.randn(3, 1, 4, ranks * TOKENS_PER_RANK, 64).to(device).requires_grad_()
    expected = F.scaled_dot_product_attention(*whole, is_causal=True)
    expected.sum().backward()

    def my_part(tensor: torch.Tensor) -> torch.Tensor:
        """An early slice and a late one, so that every rank has the same work."""
        slices = tensor.chunk(2 * ranks, -2)
        return torch.cat([slices[rank], slices[-1 - rank]], -2)

    mine = my_part(whole.detach()).requires_grad_()
    out = torch_ascend_ops.ring_attention(*mine, is_causal=True, zigzag=True)
    out.sum().backward()

    pairs = (out, expected), (mine.grad, whole.grad)
    error = torch.stack([(a - my_part(b)).abs().max() for a, b in pairs]).max()
    dist.all_reduce(error, dist.ReduceOp.MAX)
    if rank == 0:
        print(f"{ranks} ranks with {TOKENS_PER_RANK} tokens each")
        print(f"largest error in output and gradients: {error.item():.1e}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
