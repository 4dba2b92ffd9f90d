"""Which weights dropout drops: the hash of csrc/api/attention.h, and its statistics."""

import math

import numpy as np
import pytest
import torch

from .problems import fused


def kept(seeds, heads, rows, cols, p, device="cpu", dtype=torch.float32):
    """With equal scores and the identity as values, the output is the weights."""
    q, k = (torch.zeros(len(seeds), heads, n, 8).to(device, dtype) for n in (rows, cols))
    v = torch.eye(cols).to(q).expand(len(seeds), heads, -1, -1)
    seeds = torch.tensor(seeds, dtype=torch.int32, device=device)
    problem = {"query": q, "key": k, "value": v, "dropout_seeds": seeds, "dropout_p": p}
    return fused(problem)[0].cpu() != 0


@pytest.mark.kernels
@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("rows", [1, 23])
def test_every_backend_drops_what_the_header_defines(device, dtype, rows):
    def mix(x):
        for multiplier in (0x9E3779B9, 0xBB67AE85, 1):
            x = (x ^ (x >> 16)) * np.uint32(multiplier)
        return x

    seeds = [7, -(1 << 31)]
    head, token, slot = np.indices((3, rows, 70), np.uint32)
    base = mix(mix(np.array(seeds, np.int32).view(np.uint32))[:, None, None, None] + head)
    draws = ((mix(base + token) | 1) * (mix(mix(base) + slot) | 1)).view(np.int32)
    assert np.array_equal(kept(seeds, 3, rows, 70, 0.25, device, dtype), draws >= -(1 << 30))


@pytest.mark.parametrize("p", [0.5, 0.1, 0.002])
def test_dropped_weights_are_independent(p):
    """Each mean is of products of standardised draws, and may be five deviations from 0."""
    draws = (kept([1, 2], 2, 768, 768, p).double() - (1 - p)) / math.sqrt(p * (1 - p))
    pairs = [draws * draws.roll(step, axis) for axis in (2, 3) for step in (1, 2, 16, 128)]
    pairs += [draws * draws.roll(1, axis) for axis in (0, 1)]
    corners = [pairs[0] * pairs[0].roll(1, 3), pairs[1] * pairs[1].roll(64, 3)] * (p > 0.01)
    for product in (draws, *pairs, *corners, (draws * draws.mT).triu(1)):
        assert product.mean().abs() < 5 * math.sqrt(2 / draws.numel())  # Some occur twice.
    for axis in (2, 3):  # The counts of rows and of columns vary as binomial ones do.
        assert abs(draws.sum(axis).var() / 768 - 1) < 0.15
    if p == 0.5:
        for lines in (draws.flatten(0, 2), draws.mT.flatten(0, 2)):
            assert (lines @ lines.T).triu(1).abs().max() < 6.5 * math.sqrt(768)
