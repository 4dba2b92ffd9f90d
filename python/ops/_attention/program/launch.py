"""Fills an AttentionProgram, for one launch."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._runtime.launch import DTYPE_CODES
from ..._runtime.layout import with_adjacent_columns
from .graph import BOOL, FLOAT, Node
from .registers import Placed
from .steps import Lowered


def program_fields(
    lowered: Lowered, tensors: Sequence[Tensor], constants: Mapping[str, int]
) -> dict[str, Any]:
    """`constants` are those of the library's interface."""
    operands = [_operand(read, tensors[read.value]) for read in lowered.operands]
    known: dict[Any, int] = {("size", i): tensor.numel() for i, tensor in enumerate(tensors)}
    known |= {("dtype", i): DTYPE_CODES[operand.dtype] for i, operand in enumerate(operands)}
    score, mask, gradient, registers, mask_register = lowered.lists
    return {
        "score_steps": len(score),
        "mask_steps": len(mask),
        "gradient_steps": len(gradient),
        "registers": registers,
        "mask_register": mask_register,
        "steps": [_encoded(step, known, constants) for step in (*score, *mask, *gradient)],
        "operands": operands,
    }


def broadcasting(tensor: Tensor) -> Tensor:
    """With four axes, and stride 0 along those of size 1."""
    tensor = tensor[None, None, None] if tensor.dim() == 1 else tensor
    strides = [0 if n == 1 else step for n, step in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.as_strided(tensor.shape, strides)


def _operand(read: Node, tensor: Tensor) -> Tensor:
    dtype = {BOOL: torch.bool, FLOAT: torch.float32}.get(read.type, torch.int32)
    if read.op == "gather":
        return broadcasting(tensor.to(dtype).contiguous())
    if read.type == FLOAT and tensor.itemsize == 2:
        dtype = tensor.dtype
    return broadcasting(
        with_adjacent_columns(tensor if tensor.stride(3) else tensor[..., :1], dtype)
    )


def _encoded(step: Placed, known: Mapping[Any, int], constants: Mapping[str, int]) -> int:
    *registers, immediate = [known[x] if isinstance(x, tuple) else x for x in step[1:]]
    if isinstance(immediate, float):
        with np.errstate(over="ignore"):
            immediate = int(np.float32(immediate).view(np.int32))
    word = struct.pack("4BI", constants[f"kStep{step[0]}"], *registers, immediate & 0xFFFFFFFF)
    return int.from_bytes(word, "little", signed=True)
