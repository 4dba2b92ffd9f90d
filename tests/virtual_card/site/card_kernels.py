"""The ops on the virtual card that are more than a CPU kernel of the same name."""

import card_runtime
import torch
from card_memory import View, allocate_in_format


def format_cast(tensor, acl_format, **_):
    return copy_(allocate_in_format(tensor, acl_format), tensor)


def dtype_cast(tensor, dtype):
    """What `to` calls in torch_npu 2.7."""
    return copy_(tensor.new_empty(tensor.shape, dtype=dtype), tensor)


def quant_matmul(x, weight, scale, *, pertoken_scale, output_dtype):
    """As the benchmark calls it. torch_npu passes the type as torch's number for it."""
    dtype = {5: torch.float16, 15: torch.bfloat16}[output_dtype]
    return (torch.mm(x.int(), weight.int()) * scale * pertoken_scale[:, None]).to(dtype)


def copy_(to, source, non_blocking=False):
    source.expand_as(to)
    host = next((tensor for tensor in (to, source) if tensor.is_cpu), None)
    card = source.device if to.is_cpu else to.device
    between_cards = host is None and source.device != card
    if between_cards:
        card_runtime.wait(source.device)
    write = to.data.copy_ if to.is_cpu else View(to).write
    read = source.detach if source.is_cpu else View(source).read
    card_runtime.submit("copy_", card, lambda: write(read()))
    if between_cards or (host is not None and not (non_blocking and host.is_pinned())):
        card_runtime.wait(card)
    return to


def matmul_backward(grad, a, b, needed):
    """torch_npu differentiates matmul as a whole, where the CPU takes it apart."""
    left, right = a, b
    if b.dim() == 1:
        right, grad = b[:, None], grad.unsqueeze(-1)
    if a.dim() == 1:
        left, grad = a[None], grad.unsqueeze(-2)
    return (
        (grad @ right.mT).sum_to_size(left.shape).reshape(a.shape) if needed[0] else None,
        (left.mT @ grad).sum_to_size(right.shape).reshape(b.shape) if needed[1] else None,
    )


def matmul_double_backward(grad_a, grad_b, grad, a, b, needed):
    grad_a = torch.zeros_like(a) if grad_a is None else grad_a
    grad_b = torch.zeros_like(b) if grad_b is None else grad_b
    return grad_a @ b + a @ grad_b, *matmul_backward(grad, grad_a, grad_b, needed[1:])


def repeat_interleave_backward(grad, x, repeats, dim=None):
    dim = 0 if dim is None else dim % x.dim()
    return grad.unflatten(dim, (-1, repeats)).sum(dim + 1).view(x.shape)


def attention(query, key, value, mask=None, dropout_p=0.0, is_causal=False, **options):
    """In place of the vendor's fused kernel, to which torch_npu sends it."""
    if mask is not None and mask.dtype is torch.bool:
        mask = query.new_zeros(mask.shape).masked_fill(~mask, -torch.inf)
    by_formula = torch.ops.aten._scaled_dot_product_attention_math
    return by_formula(query, key, value, mask, dropout_p, is_causal, **options)[0]


KERNELS = {
    "aten::scaled_dot_product_attention": attention,
    "npu::matmul_double_backward": matmul_double_backward,
    "npu::repeat_interleave_backward_int": repeat_interleave_backward,
    "aten::copy_": copy_,
    "aten::matmul_backward": matmul_backward,
    "npu::_npu_dtype_cast": dtype_cast,
    "npu::_npu_dtype_cast_backward": dtype_cast,
    "npu::npu_format_cast": format_cast,
    "npu::npu_quant_matmul": quant_matmul,
}
