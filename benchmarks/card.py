"""What a fair time on a card takes: inputs that do not stay in L2, and no wait for the host."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

_MOST_COPIES = 64  # So inputs of a few megabytes stay in L2, as they would in a model.


@contextlib.contextmanager
def own_stream(device: torch.device) -> Iterator[None]:
    """A backward runs on its forward's stream, so to be captured, that cannot be the default."""
    if device.type != "npu":
        yield
        return
    with torch.npu.stream(torch.npu.Stream(device)):
        yield
        torch.npu.synchronize(device)


def copies_to_outgrow_l2(nbytes: int, device: torch.device) -> int:
    """How many sets of inputs, used in turn like a model's layers, fill the L2 cache twice."""
    l2_bytes = torch.npu.get_device_properties(device).L2_cache_size
    return min(-(-2 * l2_bytes // nbytes), _MOST_COPIES)


def replay_of(call: Callable[[], Any], repeats: int) -> Callable[[], Any]:
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph, stream=torch.npu.current_stream()):
        for _ in range(repeats):
            call()
    return graph.replay


def cube_cores(device: torch.device) -> int:
    """Those of the nearest part that the host model stands for."""
    return 24 if torch.npu.get_device_properties(device).cube_core_num > 20 else 20
