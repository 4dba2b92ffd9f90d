"""torch.ops.ascend.sparse4to2_pack, _unpack and _quant_matmul, and the layer's private op."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._runtime.checks import check_dtype
from .._runtime.launch import DTYPE_CODES, kernels
from .._runtime.layout import as_rows, empty
from .._runtime.operator import Call, Operator, batch_first
from .._runtime.registration import register
from . import format as stored

OUT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)

# Not every device multiplies integer matrices. Over this many columns no sum passes 2^23, so
# float32 is exact, even where its operands are cut to TF32 or bfloat16.
_EXACT_COLS = 1024


class _SparseOperator(Operator):
    def vmap(self, size: int, dims: Call, call: Call) -> tuple[Any, int]:
        """Calls the op once for each sample, since a call takes a single weight."""

        def sample(arg: Any, dim: int | None, i: int) -> Any:
            if dim is None:
                return arg
            # An empty batch has no sample to learn the shapes from, so zeros stand in.
            return arg.select(dim, i) if size else arg.sum(dim, dtype=arg.dtype)

        results = [
            self(self.Call._make(map(sample, call, dims, [i] * len(call))))
            for i in range(max(size, 1))
        ]
        if isinstance(results[0], Tensor):
            return torch.stack(results)[:size], 0
        return tuple(torch.stack(parts)[:size] for parts in zip(*results, strict=True)), 0


class _FormatOperator(_SparseOperator):
    differentiable = False

    def native(self, backend: str, call: Call) -> Any:
        return self.in_torch(call)


@register
class Pack(_FormatOperator):
    schema = "sparse4to2_pack(Tensor weight) -> (Tensor packed, Tensor index)"

    def check(self, call: Call) -> None:
        (weight,) = call
        check_dtype(self.name, "weight", weight, (torch.int8,))
        if weight.dim() != 2:
            raise ValueError(f"{self.name}: weight must be [N, K], got {list(weight.shape)}")
        _check_k(self.name, "weight", weight.shape[1])

    def fake(self, call: Call) -> tuple[Tensor, Tensor]:
        (weight,) = call
        packed_shape, index_shape = stored.stored_shapes(*weight.shape)
        return weight.new_empty(packed_shape), weight.new_empty(index_shape, dtype=torch.uint8)

    def reference(self, call: Call) -> tuple[Tensor, Tensor]:
        stored.check_two_of_four(self.name, "weight", call.weight, "see sparse4to2_prune")
        return stored.pack(call.weight)


@register
class Unpack(_FormatOperator):
    schema = "sparse4to2_unpack(Tensor packed, Tensor index, SymInt n, SymInt k) -> Tensor"

    def check(self, call: Call) -> None:
        packed, index, n, k = call
        if n < 0 or k < 0:
            raise ValueError(f"{self.name}: n and k must not be negative, got {n} and {k}")
        _check_stored(self.name, packed, index, n, k)

    def fake(self, call: Call) -> Tensor:
        return call.packed.new_empty((call.n, call.k))

    def reference(self, call: Call) -> Tensor:
        return stored.unpack(call.packed, call.index, call.n, call.k, torch.int8)


@register
class QuantMatmul(_SparseOperator):
    schema = (
        "sparse4to2_quant_matmul(Tensor x, Tensor packed, Tensor index, Tensor x_scale, "
        "Tensor weight_scale, Tensor? bias=None, *, ScalarType? out_dtype=None) -> Tensor"
    )

    def check(self, call: Call) -> None:
        x, packed, index, x_scale, weight_scale, bias, out_dtype = call
        op, shape = self.name, x.shape
        check_dtype(op, "x", x, (torch.int8,))
        check_dtype(op, "x_scale", x_scale, (torch.float32,))
        _check_operands(op, shape, packed, index, weight_scale, bias, out_dtype)
        _check_x_scale(op, x_scale.shape, shape[:-1])

    def fake(self, call: Call) -> Tensor:
        shape = *call.x.shape[:-1], call.weight_scale.shape[0]
        return empty(call.x, shape, call.out_dtype or torch.bfloat16)

    def reference(self, call: Call) -> Tensor:
        x, packed, index, x_scale, weight_scale, bias, out_dtype = call
        *leading, k = x.shape
        n = weight_scale.shape[0]
        rows = x.reshape(x.shape[:-1].numel(), k)
        product = rows.new_zeros((len(rows), n), dtype=torch.int32)
        for start in range(0, k, _EXACT_COLS):
            columns = rows[:, start : start + _EXACT_COLS].float()
            blocks = slice(start // stored.BLOCK_COLS, (start + _EXACT_COLS) // stored.BLOCK_COLS)
            weight = stored.unpack(packed[blocks], index[blocks], n, columns.shape[1], torch.int16)
            product += (columns @ weight.float().T).int()
        out = product.float().mul_(weight_scale).mul_(x_scale.reshape(-1, 1))
        if bias is not None:
            out += bias
        return out.to(out_dtype or torch.bfloat16).view(*leading, n)

    def native(self, backend: str, call: Call) -> Tensor:
        x, packed, index, x_scale, weight_scale, bias, _ = call
        out = self.fake(call)
        if not (count := out.numel()):
            return out
        n, k = weight_scale.numel(), x.shape[-1]
        if k == 0:  # One column of zeros has the same product.
            k = 1
            x = x.new_zeros((*x.shape[:-1], 1))
            packed, index = stored.pack(x.new_zeros((n, 1)))
        x, x_pitch = as_rows(x)
        kernels[backend].sparse_matmul(
            m=count // n,
            n=n,
            k=k,
            x=x,
            x_pitch=x_pitch,
            packed=packed.contiguous(),
            index=index.contiguous(),
            x_scale=x_scale.contiguous(),
            x_scale_step=x_scale.numel() > 1,
            weight_scale=weight_scale.contiguous(),
            bias=None if bias is None else bias.contiguous(),
            bias_dtype=0 if bias is None else DTYPE_CODES[bias.dtype],
            out=out,
            out_dtype=DTYPE_CODES[out.dtype],
        )
        return out

    def vmap(self, size: int, dims: Call, call: Call) -> tuple[Any, int]:
        if any(dim is not None for dim in dims._replace(x=None, x_scale=None)):
            return super().vmap(size, dims, call)
        x = batch_first(call.x, dims.x, size)
        x_scale = batch_first(call.x_scale, dims.x_scale, size)
        if x.dim() == 1:
            raise ValueError(f"{self.name}: x must be [..., K], got a scalar")
        _check_x_scale(self.name, x_scale.shape[1:], x.shape[1:-1])
        if all(length == 1 for length in x_scale.shape[1:]):
            x_scale = x_scale.reshape(size, *[1] * (x.dim() - 2)).expand(x.shape[:-1])
        return self(call._replace(x=x, x_scale=x_scale)), 0


@register
class Linear(_SparseOperator):
    """What Sparse4to2Linear computes: the matmul of an input that is rounded to int8 row by row."""

    schema = (
        "_sparse4to2_linear(Tensor input, Tensor packed, Tensor index, Tensor weight_scale, "
        "Tensor? bias, ScalarType? out_dtype) -> Tensor"
    )

    def check(self, call: Call) -> None:
        x, packed, index, weight_scale, bias, out_dtype = call
        check_dtype("Sparse4to2Linear", "input", x, OUT_DTYPES)
        _check_operands("Sparse4to2Linear", x.shape, packed, index, weight_scale, bias, out_dtype)

    def fake(self, call: Call) -> Tensor:
        x = call.input
        *leading, _ = x.shape
        return empty(x, (*leading, call.weight_scale.numel()), call.out_dtype or x.dtype)

    def reference(self, call: Call) -> Tensor:
        x, x_scale = stored.quantise_rows(call.input.float())
        return torch.ops.ascend.sparse4to2_quant_matmul.default(
            x,
            call.packed,
            call.index,
            x_scale,
            call.weight_scale,
            call.bias,
            out_dtype=call.out_dtype or call.input.dtype,
        )

    def native(self, backend: str, call: Call) -> Tensor:
        x, packed, index, weight_scale, bias, _ = call
        n, k, count = weight_scale.numel(), x.shape[-1], x.numel()
        if backend != "cpu" or not (n and count):
            return self.in_torch(call)
        out = self.fake(call)
        x, x_pitch = as_rows(x)
        _linear_kernel(kernels[backend].sparse_linear)(
            input=x,
            input_dtype=DTYPE_CODES[x.dtype],
            m=count // k,
            n=n,
            k=k,
            x_pitch=x_pitch,
            packed=packed.contiguous(),
            index=index.contiguous(),
            weight_scale=weight_scale.contiguous(),
            bias=None if bias is None else bias.contiguous(),
            bias_dtype=0 if bias is None else DTYPE_CODES[bias.dtype],
            out=out,
            out_dtype=DTYPE_CODES[out.dtype],
        )
        return out

    def vmap(self, size: int, dims: Call, call: Call) -> tuple[Any, int]:
        if any(dim is not None for dim in dims[1:]):
            return super().vmap(size, dims, call)
        return self(call._replace(input=call.input.movedim(dims.input, 0))), 0


@functools.cache
def _linear_kernel(kernel: Any) -> Callable[..., None]:
    """It makes the int8 activations itself."""
    return kernel.taking(x=None, x_scale=None, x_scale_step=0)


def _check_operands(
    op: str,
    x: torch.Size,
    packed: Tensor,
    index: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
) -> None:
    """Everything but the activations, of which `x` is the shape."""
    columns = weight_scale.shape
    if not x:
        raise ValueError(f"{op}: x must be [..., K], got a scalar")
    _check_k(op, "x", x[-1])
    check_dtype(op, "weight_scale", weight_scale, (torch.float32,))
    if len(columns) != 1:
        raise ValueError(f"{op}: weight_scale must be [N], got {list(columns)}")
    _check_stored(op, packed, index, columns[0], x[-1])
    if bias is not None:
        check_dtype(op, "bias", bias, OUT_DTYPES)
        if bias.shape != columns:
            raise ValueError(
                f"{op}: bias must have weight_scale's shape, {list(columns)}, "
                f"got {list(bias.shape)}"
            )
    if out_dtype is not None and out_dtype not in OUT_DTYPES:
        raise TypeError(f"{op}: out_dtype must be bfloat16, float16 or float32, got {out_dtype}")


def _check_k(op: str, name: str, k: int) -> None:
    if k > stored.MAX_K:
        raise ValueError(f"{op}: {name} must have at most {stored.MAX_K} columns (K), got {k}")


def _check_x_scale(op: str, shape: torch.Size, leading: torch.Size) -> None:
    per_row = shape == leading if len(shape) == len(leading) else shape == (*leading, 1)
    if not per_row and math.prod(shape) != 1:
        raise ValueError(
            f"{op}: x_scale must be {list(leading)}, {[*leading, 1]} or one value, "
            f"got {list(shape)}"
        )


def _check_stored(op: str, packed: Tensor, index: Tensor, n: int, k: int) -> None:
    check_dtype(op, "packed", packed, (torch.int8,))
    check_dtype(op, "index", index, (torch.uint8,))
    packed_shape, index_shape = stored.stored_shapes(n, k)
    if packed.shape != packed_shape or index.shape != index_shape:
        raise ValueError(
            f"{op}: for N = {n} and K = {k}, packed must be {list(packed_shape)} and index "
            f"{list(index_shape)}, got {list(packed.shape)} and {list(index.shape)}"
        )
