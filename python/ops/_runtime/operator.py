"""What an op consists of. registration.py makes one callable."""

from __future__ import annotations

from collections import namedtuple
from collections.abc import Callable, Sequence
from itertools import zip_longest
from operator import itemgetter
from typing import Any, ClassVar

import torch
from torch import Tensor

from . import torch_private as private
from .backend import CPU_BACKENDS, backend_for

# A named tuple of all of an op's arguments, with the names and defaults of its schema.
Call = Any
TENSOR_LIST = "Optional[List[Tensor]]"


class Operator:
    """One overload of torch.ops.ascend. Its first argument is the tensor that picks the backend.

    A subclass states its signature once, in `schema`, and gives the methods below.
    """

    schema: ClassVar[str]
    differentiable: ClassVar[bool] = True  # False if every output is an integer.

    Call: Any
    """The named tuple of its arguments. By default it is made from the schema."""
    run: ClassVar[Callable[[Any], Any]]
    """Calls the op, past the dispatcher if it can. It may leave a backend's report out."""

    check: Callable[[Any], None]
    """Raises on bad arguments. It runs on every backend and on fake tensors, all on one device."""
    check_addresses: Callable[[Call], None]
    """For an op that writes its inputs, the checks that need real tensors."""
    fake: Callable[[Call], Any]
    """Uninitialised outputs, with the strides of the real ones."""
    reference: Callable[[Call], Any]
    """The op in pure torch."""
    native: Callable[[str, Call], Any]
    """(backend, call): the op on "cpu", "sim" or "npu". It returns no views."""
    vmap: Callable[[int, Call, Call], Any]
    """(batch size, each argument's batch axis or None, call): the outputs and their batch axes."""
    sharded: Callable[[Call], Any]
    """Optional: the op on DTensors, made of differentiable calls on this rank's shards."""

    def __init__(self, op: Any) -> None:
        self.op = op
        schema = private.parse_schema(self.schema)
        self.name, arguments = schema.name, schema.arguments
        if not hasattr(self, "Call"):
            defaults = [argument.default_value for argument in arguments]
            self.Call = namedtuple("Call", [a.name for a in arguments], defaults=defaults)  # type: ignore[misc]
        self.written = [i for i, a in enumerate(arguments) if a.alias_info is not None]
        # One argument may be a list of tensors.
        kinds = [str(argument.type) for argument in arguments]
        self.list_place = kinds.index(TENSOR_LIST) if TENSOR_LIST in kinds else None
        places = [i for i, kind in enumerate(kinds) if kind in ("Tensor", "Optional[Tensor]")]
        self._tensor_places = places
        self._pick_tensors = itemgetter(*places) if places[1:] else itemgetter(slice(1))
        self._keywords = [argument.name for argument in arguments if argument.kwarg_only]

    def __call__(self, call: Call) -> Any:
        """Goes through the dispatcher."""
        positional = len(call) - len(self._keywords)
        keywords = dict(zip(self._keywords, call[positional:], strict=True))
        return self.op(*call[:positional], **keywords)

    def parse(self, *args: Any, **kwargs: Any) -> Call:
        """The dispatcher's arguments, with an empty list of tensors in place of none."""
        call, place = self.Call(*args, **kwargs), self.list_place
        return call if place is None or call[place] else call._replace(**{call._fields[place]: []})

    def tensors(self, call: Call) -> tuple[Any, ...]:
        """What a call, or anything of its form, has in the places of tensors, the list last."""
        picked = self._pick_tensors(call)
        return picked if self.list_place is None else (*picked, *call[self.list_place])

    def with_tensors(self, call: Call, tensors: Sequence[Any] = ()) -> Call:
        """The reverse. Without `tensors`, a call that keeps none alive."""
        values, count = list(call), len(self._tensor_places)
        for place, tensor in zip_longest(self._tensor_places, tensors[:count]):
            values[place] = tensor
        if self.list_place is not None:
            values[self.list_place] = list(tensors[count:])
        return self.Call._make(values)

    def regrouped(self, flat: Sequence[Any]) -> Call:
        """From a value for each argument, and after those one for each tensor of the list."""
        values, count = list(flat), len(self.Call._fields)
        if self.list_place is not None:
            values[self.list_place] = values[count:]
        return self.Call(*values[:count])

    def needs(self, ctx: Any) -> Call:
        """Whether each argument needs a gradient."""
        return self.regrouped(ctx.needs_input_grad[:-1])

    def compute(self, backend: str, call: Call) -> Any:
        if backend == "reference":
            return self.in_torch(call)
        if call[0].dtype is torch.float64:
            raise TypeError(
                f"{self.name}: the {backend} backend has no float64; convert the input to float32, "
                "or run it as a CPU tensor on the reference backend"
            )
        return self.native(backend, call)

    def in_torch(self, call: Call) -> Any:
        # Without view tracking, an output that is a view of a temporary is an ordinary tensor.
        with private.no_autocast(), private.below_view_tracking():
            return self.reference(call)

    def check_derivatives(self, call: Call) -> None:
        """Raises, before anything runs, if a derivative is wanted that cannot be given."""

    def forward(self, ctx: Any, call: Call) -> Any:
        """Returns `self(call)`, and saves what `backward` and `jvp` need with `save`."""
        return self(call)

    def backward(self, ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        """Gradients for the leading arguments. An unused output's grad is None."""
        raise NotImplementedError(f"{self.name} has no gradient; detach its inputs")

    def jvp(self, ctx: Any, tangents: Call) -> Any:
        """Takes a tangent or None for each argument, and reads `saved_primals(ctx)`."""
        raise NotImplementedError(f"{self.name} has no forward derivative; detach its inputs")


class ReportsBackend(Operator):
    """Put before an op's class, it adds the last output that a `FollowsBackend` op takes.

    The backend travels as a tensor, so that a compiled backward follows its forward too.
    """

    def compute(self, backend: str, call: Call) -> Any:
        return *super().compute(backend, call), backend_report(backend, call[0])

    def fake(self, call: Call) -> Any:
        return *super().fake(call), backend_report("reference", call[0])


class FollowsBackend(Operator):
    """A backward op, which runs where its argument `backend` says that the forward did."""

    differentiable = False

    def check(self, call: Call) -> None:
        """The forward has checked the inputs, and autograd the gradients."""

    def compute(self, backend: str, call: Call) -> Any:
        if call.backend.is_cpu and (code := int(call.backend)) >= 0:
            backend = CPU_BACKENDS[code]
        return super().compute(backend, call)


def backend_report(backend: str | None, like: Tensor) -> Tensor:
    """With None, the backward runs on the backend that is chosen when it is called."""
    if like.is_cpu:
        code = -1 if backend is None else CPU_BACKENDS.index(backend)
        return like.new_full((), code, dtype=torch.int32)
    return like.new_empty(0, dtype=torch.int32)  # A card has no choice, and a fill is a launch.


def reported_backend(call: Call) -> str:
    """The backend of the forward, from a backward's arguments."""
    known = call.backend.is_cpu and private.has_values(call.backend) and int(call.backend) >= 0
    return CPU_BACKENDS[int(call.backend)] if known else backend_for(call[0])


def save(ctx: Any, *inputs: Tensor | None, outputs: Sequence[Tensor | None] = ()) -> None:
    ctx.save_for_backward(*inputs, *outputs)
    # A checkpoint may end its recomputation before torch lets go of these, and an output that is
    # not detached would then keep its own node alive.
    if private.dual_level_active():
        ctx.save_for_forward(*inputs, *(t if t is None else t.detach() for t in outputs))


def saved_primals(ctx: Any) -> list[Any]:
    return [None if tensor is None else private.primal(tensor) for tensor in ctx.saved_tensors]


def derivatives_are_tracked() -> bool:
    """Whether what a backward computes now may itself be differentiated or batched."""
    return torch.is_grad_enabled() or private.dual_level_active() or private.transform_active()


def batch_first(tensor: Tensor, dim: int | None, size: int) -> Tensor:
    """For vmap rules: the tensor with its batch dimension in front, expanded if it had none."""
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
