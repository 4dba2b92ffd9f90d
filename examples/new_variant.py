"""Builds a new attention variant, checks it, trains a small model with it, and models its cost.

The variant: a token sees a local window and every 16th token before it, and each head learns how
fast its scores fade with the logarithm of the distance.
"""

import argparse
import warnings

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import create_block_mask

import torch_ascend_ops as ops

TOKENS, HEADS, WIDTH, SYMBOLS, LAG = 256, 4, 16, 12, 5

warnings.simplefilter("error", ops.SlowPathWarning)  # All of this stays in the fused kernels.


def visible(batch: Tensor, head: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
    return (q_idx >= kv_idx) & ((q_idx - kv_idx < 24) | (kv_idx % 16 == 0))


class FadingAttention(nn.Module):
    def __init__(self, device: str) -> None:
        super().__init__()
        self.fade = nn.Parameter(torch.full((HEADS,), 0.5))
        self.focus = nn.Parameter(torch.linspace(0.5, 2.5, HEADS))
        self.blocks = create_block_mask(visible, None, None, TOKENS, TOKENS, device, 64)

    def faded(
        self, score: Tensor, batch: Tensor, head: Tensor, q_idx: Tensor, kv_idx: Tensor
    ) -> Tensor:
        distance = (q_idx - kv_idx).abs().log1p()
        return score - self.fade[head].exp() * (distance - self.focus[head]) ** 2

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return ops.flex_attention(q, k, v, self.faded, self.blocks)


class Model(nn.Module):
    """It has no position embedding, so only the variant can tell it where to look."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self.embed = nn.Embedding(SYMBOLS, 3 * HEADS * WIDTH)
        self.attention = FadingAttention(device)
        self.predict = nn.Linear(HEADS * WIDTH, SYMBOLS)
        nn.init.normal_(self.embed.weight, std=0.3)

    def forward(self, symbols: Tensor) -> Tensor:
        q, k, v = (
            self.embed(symbols).bfloat16().unflatten(2, (3, HEADS, WIDTH)).permute(2, 0, 3, 1, 4)
        )
        return self.predict(self.attention(q, k, v).transpose(1, 2).flatten(2).float())


@torch.no_grad()
def largest_error(attention: FadingAttention, device: str) -> float:
    """Against the whole matrix of scores, in float64."""
    q, k, v = torch.randn(3, 1, HEADS, TOKENS, WIDTH).half()
    scores = q.double() @ k.double().mT / WIDTH**0.5
    place = torch.meshgrid([torch.arange(size) for size in scores.shape], indexing="ij")
    scores = attention.cpu().faded(scores, *place).where(visible(*place), -torch.inf)
    out = attention.to(device)(q.to(device), k.to(device), v.to(device))
    return (out.cpu() - scores.softmax(3) @ v.double()).abs().max().item()


def train(model: Model, device: str, steps: int) -> list[float]:
    """The task is to repeat the symbol from LAG places back."""
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=0.05), []
    for _ in range(steps):
        symbols = torch.randint(SYMBOLS, (4, TOKENS)).to(device)
        loss = nn.functional.cross_entropy(model(symbols)[:, LAG:].mT, symbols[:, :-LAG])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@torch.no_grad()
def modelled_cycles() -> tuple[int, int]:
    """On the host model of an Atlas A2: the variant's, and those of plain causal attention."""
    q, k, v = torch.randn(3, 4, HEADS, TOKENS, WIDTH).bfloat16()
    with ops.use_backend("sim"), ops.sim.record() as launches:
        FadingAttention("cpu")(q, k, v)
        ops.flash_attention(q, k, v, is_causal=True)
    return launches[0].cycles, launches[1].cycles


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    torch.manual_seed(0)
    model = Model(options.device).to(options.device)
    print(f"largest error against float64: {largest_error(model.attention, options.device):.1e}")
    losses = train(model, options.device, options.steps)
    print(f"loss: {losses[0]:.2f} at first, {losses[-1]:.2f} at the end")
    sharpest = model.attention.fade.argmax()
    print(f"the sharpest head looks {model.attention.focus[sharpest].expm1():.1f} places back")
    variant, plain = modelled_cycles()
    print(f"modelled cycles: {variant:,}, where plain causal attention takes {plain:,}")


if __name__ == "__main__":
    main()
