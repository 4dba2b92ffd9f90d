"""torch's own ops on the virtual card: their CPU kernels, run in stream order.

torch_npu keeps what needs no kernel of the vendor's: allocation, views, streams and autograd, and
its fallback for the ops that a card lacks too.
"""

import functools
import warnings

import card_kernels
import card_peers
import card_rules
import card_runtime
import torch
import torch_npu
from card_memory import View
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL"), torch.library.Library("npu", "IMPL")
_KEPT = {
    *("empty", "empty_strided", "empty_like", "new_empty_strided", "resize_", "resize_as_", "set_"),
    *(
        "_to_copy",
        "contiguous",
        "record_stream",
        "is_pinned",
        "_pin_memory",
        "is_set_to",
    ),
    *("get_npu_format", "get_storage_size", "empty_with_format", "unsafe_empty_with_format"),
}
_TAKE_CPU_INDICES = {"index", "index_put", "index_put_", "_index_put_impl_"}
_UPDATES = {aten.add_.Tensor, aten.mul_.Tensor, aten.fill_.Scalar, aten.zero_.default}
_DIVISIONS = {"div", "floor_divide", "remainder", "fmod"}  # They are not rehearsed on zeros.
# The host has to wait for these, as on a card; the last because they use the CPU's generator.
_AT_ONCE = {
    torch.Tag.data_dependent_output,
    torch.Tag.dynamic_output_shape,
    torch.Tag.nondeterministic_seeded,
}


def install():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        implemented = torch._C._dispatch_get_registrations_for_dispatch_key("PrivateUse1")
        own_kernels = card_kernels.KERNELS | card_peers.KERNELS
        for name in implemented:
            namespace, _, rest = name.partition("::")
            base, _, overload = rest.partition(".")
            if namespace not in ("aten", "npu") or base in _KEPT:
                continue
            # torch_npu registers a few kernels for ops that do not exist.
            op = getattr(getattr(getattr(torch.ops, namespace), base, 0), overload or "default", 0)
            if op and not op.is_view and torch.Tag.inplace_view not in op.tags:
                kernel = own_kernels.get(name) or functools.partial(
                    run if namespace == "aten" else lack, op
                )
                _library[namespace == "npu"].impl(rest, kernel, "PrivateUse1")
        _library[0].impl(
            "scaled_dot_product_attention", card_kernels.attention, "AutogradPrivateUse1"
        )
        _library[1].impl("npu_fusion_attention", card_peers.fusion_attention, "AutogradPrivateUse1")
        vars(torch_npu).update(card_peers.ATB)
        if hasattr(torch.library, "get_kernel"):  # From torch 2.9.
            for op in (aten.empty.memory_format, aten.empty_strided.default):
                kernel = functools.partial(junk, torch.library.get_kernel(op, "PrivateUse1"))
                _library[0].impl(op, kernel, "PrivateUse1", with_keyset=True)


def lack(op, *args, **kwargs):
    raise NotImplementedError(f"the virtual card lacks the vendor's kernel for {op}")


def junk(allocate, keys, *args, **kwargs):
    """A block that the caching allocator hands out again would hold its last, plausible values."""
    tensor = allocate.call_boxed(keys, *args, **kwargs)
    card_runtime.fill_with_junk(tensor)
    return tensor


def run(op, *args, **kwargs):
    card_rules.check(op, args, kwargs)
    card, written = _card_of(op, args, kwargs), _written(op, args, kwargs)
    if "device" in kwargs:
        kwargs |= {"device": torch.device("cpu"), "pin_memory": None}
    if generator := kwargs.get("generator"):
        kwargs["generator"] = _on_host(generator)
    if at_once := _needs_values(op, args):
        card_runtime.wait(card)
    elif op in _UPDATES and args[0].numel() > 1 << 20:  # Too costly to rehearse.
        _defer(op, card, args, kwargs, [View(args[0])] * 2)
        return args[0]

    # A rehearsal on the CPU gives shapes and errors. It runs on zeros, unless it needs the values.
    with card_runtime.plain_torch():
        byte = int(op.overloadpacket.__name__.rstrip("_") in _DIVISIONS)
        doubles = {id(t): _double(t, at_once, byte) for t in _tensors(args, kwargs)}
        trial_args, trial_kwargs = tree_map_only(Tensor, lambda t: doubles[id(t)], (args, kwargs))
        trial = op(*trial_args, **trial_kwargs)
    originals = {id(doubles[id(tensor)]): tensor for tensor in written}
    for tensor in written:
        if tensor.shape != doubles[id(tensor)].shape:
            tensor.resize_(doubles[id(tensor)].shape)

    def output(value):
        if id(value) in originals:
            return originals[id(value)]
        if op is aten.clone.default:
            return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=card)
        return torch.empty(value.shape, dtype=value.dtype, device=card)

    result = tree_map_only(Tensor, output, trial)
    targets = [View(tensor) for tensor in _tensors(result, written)]
    if at_once:
        values = _tensors(trial, [doubles[id(tensor)] for tensor in written])
        card_runtime.submit(str(op), card, functools.partial(_store, targets, values))
    else:
        _defer(op, card, args, kwargs, targets)
    return result


def _defer(op, card, args, kwargs, targets):
    """`targets` take the op's results, and then the arguments that it writes."""
    places = tree_map_only(Tensor, _place, (args, kwargs))

    def work():
        args, kwargs = tree_map_only(View, View.read, places)
        _store(targets, _tensors(op(*args, **kwargs), _written(op, args, kwargs)))

    card_runtime.submit(str(op), card, work)


def _store(targets, values):
    for target, value in zip(targets, values, strict=True):
        if value.data_ptr() != target.address:
            target.write(value)


def _place(tensor):
    return tensor.detach().clone() if tensor.is_cpu else View(tensor)


def _double(tensor, with_values, byte):
    if tensor.is_cpu or with_values:
        return (tensor if tensor.is_cpu else View(tensor).read()).clone()
    double = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
    double.untyped_storage().fill_(byte)
    return double


def _tensors(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


def _written(op, args, kwargs):
    return _tensors(
        [
            args[i] if i < len(args) else kwargs.get(argument.name)
            for i, argument in enumerate(op._schema.arguments)
            if argument.alias_info is not None and argument.alias_info.is_write
        ]
    )


def _card_of(op, args, kwargs):
    """Also refuses tensors from two devices."""
    any_from_host = op.overloadpacket.__name__ in _TAKE_CPU_INDICES
    tensors = [t for t in _tensors(args, kwargs) if not t.is_cpu or (t.dim() and not any_from_host)]
    devices = {tensor.device for tensor in tensors}
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {devices}")
    return kwargs.get("device") or devices.pop()


def _needs_values(op, args):
    if op is aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in _tensors(args[1]))
    return not _AT_ONCE.isdisjoint(op.tags)


@functools.cache
def _on_host(generator):
    return torch.Generator().manual_seed(generator.initial_seed())
