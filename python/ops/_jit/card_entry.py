"""The text that bisheng compiles around a user's kernel. It needs only the standard library."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

ENTRY = "jit"


def entry_source(directive: str, name: str, sizes: Sequence[int], headers: Path) -> str:
    """`directive` includes the kernel, whose packed arguments take `sizes` bytes each.

    The launch spells out each argument, since bisheng gives a kernel another type in host code.
    """
    offsets = list(accumulate(sizes, initial=8))[:-1]
    arguments = ", ".join(f"jit::Argument{{ascend_ops_arguments + {at}}}" for at in offsets)
    # The header's folder must not be searched, since it holds the model's kernel_operator.h.
    entry = (headers / "jit/entry.h").read_text().replace("#pragma once", "")
    return f"""{directive}
{entry}
ASCEND_OPS_JIT_EXPORT int64_t ascend_ops_{ENTRY}(
    const char* ascend_ops_arguments, const ascend_ops::jit::Device* ascend_ops_device) {{
  namespace jit = ascend_ops::jit;
  jit::Status();
  const uint32_t ascend_ops_blocks = jit::Blocks(ascend_ops_arguments);
  void* ascend_ops_stream = ascend_ops_device->stream;
  ::{name.removeprefix("::")}<<<ascend_ops_blocks, 0, ascend_ops_stream>>>({arguments});
  return jit::Status();
}}
"""
