"""Repeats a launch on the cpu backend without checking and laying out its arguments again.

That work costs more than a small kernel, and depends only on the call's signature: the shapes,
strides and dtypes of its tensors, and its other arguments. So the first call with a signature is
watched. If all it did was launch one kernel on its own inputs and outputs, later calls allocate
the outputs and launch with the new addresses.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ._native import Entry, watch
from ._torch_private import empty_on_cpu

_MAX_SIGNATURES = 1024  # Per op.

Args = tuple[Any, ...]
Options = dict[str, Any]


class _Plan:
    """One launch. Each of `addresses` pairs a field with an index into (*args, *outputs)."""

    def __init__(
        self, entry: Entry, fields: Args, addresses: list[tuple[int, int]], result: Any
    ) -> None:
        self._entry = entry
        self._values = [0 if f is None or isinstance(f, Tensor) else f for f in fields]
        self._addresses = addresses
        self._single = isinstance(result, Tensor)
        self._outputs = [(tuple(out.shape), out.stride(), out.dtype) for out in _outputs(result)]

    def run(self, args: Args) -> Any:
        """The op's result, or None if the kernel did not finish."""
        outputs = tuple([empty_on_cpu(*layout) for layout in self._outputs])
        tensors = args + outputs
        values = self._values.copy()
        for field, index in self._addresses:
            values[field] = tensors[index].data_ptr()
        if self._entry.on_cpu(values) != 0:
            return None
        return outputs[0] if self._single else outputs


class Replayer:
    """Stands in for `compute(args, options)`. `before_replay(*args)` checks what may differ."""

    def __init__(
        self, compute: Callable[[Args, Options], Any], before_replay: Callable[..., None] | None
    ) -> None:
        self._compute = compute
        self._before_replay = before_replay
        self._plans: dict[Args, _Plan | None] = {}

    def __call__(self, args: Args, options: Options) -> Any:
        # repr tells 1 from 1.0 and 0.0 from -0.0, and takes lists.
        signature = (
            *[(a.shape, a.stride(), a.dtype) if isinstance(a, Tensor) else repr(a) for a in args],
            *options.items(),
        )
        if plan := self._plans.get(signature):
            if self._before_replay:
                self._before_replay(*args)
            if (result := plan.run(args)) is not None:
                return result
            self._plans[signature] = None  # It wants a workspace, or has an error to raise.
        if signature in self._plans:
            return self._compute(args, options)
        launches: list[tuple[Entry, Args]] = []
        watch.launches = launches
        try:
            result = self._compute(args, options)
        finally:
            watch.launches = None
        self._learn(signature, args, launches, result)
        return result

    def _learn(
        self, signature: Args, args: Args, launches: list[tuple[Entry, Args]], result: Any
    ) -> None:
        everything = (*args, *_outputs(result))
        tensors = [(t.data_ptr(), i) for i, t in enumerate(everything) if isinstance(t, Tensor)]
        index_at = dict(tensors)
        if len(index_at) < len(tensors):
            return  # Two tensors start at one address, so a field could mean either.
        if len(self._plans) >= _MAX_SIGNATURES:
            self._plans.clear()
        plan = None
        if len(launches) == 1:
            entry, fields = launches[0]
            pointers = {i: f.data_ptr() for i, f in enumerate(fields) if isinstance(f, Tensor)}
            addresses = [(i, index_at[p]) for i, p in pointers.items() if p in index_at]
            unwritten = set(range(len(args), len(everything))) - {index for _, index in addresses}
            if len(addresses) == len(pointers) and not unwritten:
                plan = _Plan(entry, fields, addresses, result)
        self._plans[signature] = plan


def _outputs(result: Any) -> Sequence[Tensor]:
    return (result,) if isinstance(result, Tensor) else result
