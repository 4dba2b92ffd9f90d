"""Calls the forward's entry point with hand-written steps, and follows csrc/api/attention.h in
float64. This reaches what the op would refuse, and steps and layouts that it seldom produces.

A problem is as in problems.py, with these further keys:
    steps     (score steps, mask steps), each a list of (name, to, a, b, immediate). Trailing zeros
              may be left out. The last mask step's result says what is visible.
    operands  tensors of four axes, which are not expanded
    blocks    (states, queries of a block, keys of a block)
    dropout   (seeds, share of the weights to drop)
"""

import math
import struct

import torch

from torch_ascend_ops._runtime.launch import DTYPE_CODES, kernels

from .problems import sequences, slots, to_device

IMMEDIATE = 255
HIDDEN, PARTIAL, FULL = range(3)

_FLOAT = "add sub mul div minimum maximum abs exp log sqrt tanh floor lt le eq ge gt"
_INT = "int_add int_sub int_mul int_minimum int_maximum int_bitwise_and int_le int_eq"
OPCODES = (
    f"fill copy load diagonal gather distance {_FLOAT} {_INT} to_float to_int "
    "logical_and logical_or logical_not select select_or_constant sum sum_diagonal scatter"
).split()
_UNARY = {"abs", "exp", "log", "sqrt", "tanh", "floor", "logical_not"}


def launch(backend, device, problem, statistics=False):
    """out and lse, and with `statistics` max_scores and weight_sums. They start out as 7s."""
    query = problem["query"]
    out = query.new_full((*query.shape[:3], problem["value"].size(3)), 7, device=device)
    rows = [torch.full(query.shape[:3], 7.0, device=device) for _ in range(1 + 2 * statistics)]
    named = dict(zip(("lse", "max_scores", "weight_sums"), [*rows, None, None], strict=False))
    kernels[backend].attention(**problem_fields(backend, device, problem), out=out, **named)
    return [tensor.cpu() for tensor in (out, *rows)]


def problem_fields(backend, device, problem, gradient_steps=()):
    """Those of an AttentionProblem."""
    p = to_device(problem, device)
    query, value, table, bounds = (
        p["query"],
        p["value"],
        p.get("block_table"),
        p.get("query_bounds"),
    )
    count = len(query) if bounds is None else len(bounds) - 1
    score, mask = ([_padded(step) for step in steps] for steps in p.get("steps", ((), ())))
    steps = [*score, *mask, *map(_padded, gradient_steps)]
    operands = to_device(dict(enumerate(p.get("operands", ()))), device).values()
    states, block_queries, block_keys = p.get("blocks", (None, 1, 1))
    seeds, share = p.get("dropout", (None, 0))
    pointers = "query key value query_bounds key_bounds key_begins key_ends block_table sinks"
    fields = {
        **{name: p.get(name) for name in pointers.split()},
        **dict(zip(("heads", "query_tokens", "width"), query.shape[1:], strict=True)),
        **dict(zip(("key_batch", "key_heads", "key_tokens"), value.shape, strict=False)),
        **{name: p.get(name, 0) for name in ("softcap", "align_ends", "alibi_diagonal")},
        "dtype": DTYPE_CODES[query.dtype],
        "sequences": count,
        "value_width": value.size(3),
        "table_width": 1 if table is None else table.size(1),
        "scale": query.size(3) ** -0.5,
        "min_diagonal": p.get("min_diagonal", -(2**40)),
        "max_diagonal": p.get("max_diagonal", 2**40),
        "mask": _broadcast(p.get("mask"), 3),
        "mask_dtype": DTYPE_CODES[p.get("mask", query).dtype],
        "mask_keys": 0,
        "blocks": None if states is None else _broadcast(states.to(device), 3),
        "block_queries": block_queries,
        "block_keys": block_keys,
        "dropout_seeds": None if seeds is None else seeds.to(device),
        "dropout_threshold": _threshold(share),
        "dropout_scale": 1 / (1 - share),
        "score_steps": len(score),
        "mask_steps": len(mask),
        "gradient_steps": len(gradient_steps),
        "registers": max((step[1] + 1 for step in steps), default=0),
        "mask_register": mask[-1][1] if mask else 0,
        "steps": [_encoded(step, problem.get("operands")) for step in steps],
        "operands": [_broadcast(operand, 4) for operand in operands],
    }
    return fields


def contract(problem):
    """What `launch` should return with statistics."""
    get, query = problem.get, problem["query"].double()
    batch, heads, tokens, width = query.shape
    out = query.new_zeros(batch, heads, tokens, problem["value"].size(3))
    lse, largest = (query.new_full((batch, heads, tokens), -math.inf) for _ in range(2))
    for n, (entry, rows, cols, entries, places) in enumerate(sequences(problem)):
        k, v = (
            t[entries, :, places].transpose(0, 1).repeat_interleave(heads // t.size(1), 0).double()
            for t in (problem["key"], problem["value"])
        )
        scores = query[entry][:, rows] @ k.mT * width**-0.5
        if softcap := get("softcap"):
            scores = softcap * torch.tanh(scores / softcap)
        shift = len(cols) - len(rows) if get("align_ends") else 0
        diagonal = torch.arange(len(cols)) - torch.arange(len(rows))[:, None] - shift
        scores, visible = _run_steps(problem, scores, n, rows, cols, diagonal)
        if get("blocks"):
            states, *sides = problem["blocks"]
            states = _at(states, entry, rows[:, None] // sides[0], cols // sides[1])
            visible = (states == FULL) | (visible & (states != HIDDEN))
        if get("mask") is not None:
            mask = _at(problem["mask"], entry, rows[:, None], cols)
            visible = visible & mask if mask.dtype == torch.bool else visible
            scores = scores if mask.dtype == torch.bool else scores + mask
        band = diagonal.clamp(get("min_diagonal", -(2**40)), get("max_diagonal", 2**40))
        scores = scores.masked_fill(~(visible & (band == diagonal)), -math.inf)
        sinks = get("sinks", torch.full((heads,), -math.inf)).double()
        logits = torch.cat([scores, sinks[:, None, None].expand(-1, len(rows), 1)], -1)
        largest[entry, :, rows] = logits.amax(-1)
        blind = (logits == -math.inf).all(-1, keepdim=True)
        logits = logits.masked_fill(blind, 0)  # Keeps NaN out of the gradients.
        lse[entry, :, rows] = logits.logsumexp(-1).masked_fill(blind[..., 0], -math.inf)
        weights = logits.softmax(-1).masked_fill(blind, 0)[..., :-1]
        if get("dropout"):
            seeds, share = problem["dropout"]
            weights = weights * _kept(seeds[entry], heads, rows, cols, share) / (1 - share)
        out[entry, :, rows] = weights @ v
    return out, lse, largest, torch.ones_like(lse)


def check(backend, device, problem):
    """Rounding the weights and then the output costs at most a unit of the largest value each."""
    out, *rows = launch(backend, device, problem, statistics=True)
    expected_out, *expected_rows = contract(problem)
    largest = problem["value"].nan_to_num(0).abs().max() / (1 - problem.get("dropout", (0, 0))[1])
    atol = torch.finfo(out.dtype).eps * float(largest)
    torch.testing.assert_close(out.double(), expected_out, rtol=0, atol=atol)
    for actual, expected in zip(rows, expected_rows, strict=True):
        torch.testing.assert_close(actual.double(), expected, rtol=1e-5, atol=2e-5)


def operand_shapes(problem):
    """The last two sizes of an operand of each form."""
    queries, keys = problem["query"].size(2), slots(problem)
    return {
        "uniform": (1, 1),
        "row": (queries, 1),
        "key": (1, keys),
        "dense": (queries, keys),
        "diagonal": (1, queries + keys - 1),
    }


def _padded(step):
    return (*step, 0, 0, 0)[:5]


def _encoded(step, operands):
    name, to, a, b, immediate = step
    if name in ("load", "diagonal"):
        b = DTYPE_CODES[operands[a].dtype]
    if name == "gather":
        immediate = operands[b].numel()
    layout = "<4Bf" if isinstance(immediate, float) else "<4Bi"
    return struct.unpack("<q", struct.pack(layout, OPCODES.index(name), to, a, b, immediate))[0]


def _broadcast(tensor, axes):
    """With stride 0 along each of the first axes that has size 1."""
    if tensor is None:
        return None
    strides = [0 if i < axes and n == 1 else tensor.stride(i) for i, n in enumerate(tensor.shape)]
    return tensor.as_strided(tensor.shape, strides)


def _at(tensor, entry, rows, cols):
    return tensor[entry % len(tensor)][:, rows % tensor.size(2), cols % tensor.size(3)]


def _run_steps(problem, scores, n, rows, cols, diagonal):
    def wide(tensor):
        return tensor.double() if tensor.is_floating_point() else tensor

    def constant(value):
        return wide(torch.tensor(value, dtype=torch.int32 if isinstance(value, int) else None))

    operands, (score, mask) = problem.get("operands"), problem.get("steps", ((), ()))
    r = {0: scores}
    for name, to, a, b, immediate in map(_padded, (*score, *mask)):
        r[IMMEDIATE] = constant(immediate)
        if name in ("fill", "copy"):
            r[to] = r[IMMEDIATE if name == "fill" else a]
        elif name in ("load", "diagonal"):
            offset = problem["query"].size(2) - 1 - rows[:, None] if name == "diagonal" else 0
            r[to] = wide(_at(operands[a], n, rows[:, None], cols + offset))
        elif name == "gather":
            r[to] = wide(operands[b].flatten()[r[a].clamp(0, operands[b].numel() - 1)])
        elif name == "distance":
            r[to] = (diagonal - problem.get("alibi_diagonal", 0)).abs().double()
        elif name in ("to_float", "to_int"):
            r[to] = r[a].float().double() if name == "to_float" else r[a].floor().int()
        elif name.startswith("select"):
            r[to] = torch.where(r[a], r[b], r[immediate if name == "select" else IMMEDIATE])
        else:
            sources = [r[a]] if name in _UNARY else [r[a], r[b]]
            r[to] = getattr(torch, name.removeprefix("int_"))(*sources)
    return r[0].expand_as(scores), r[mask[-1][1]] if mask else torch.tensor(True)


def _threshold(share):
    return round(share * 2**24) * 256 - 2**31


def _kept(seed, heads, tokens, slots, share):
    def fold(x):
        return x ^ (x >> 16)

    def mix(x):
        return fold(fold(fold(x % 2**32) * 0x9E3779B9 % 2**32) * 0xBB67AE85 % 2**32)

    base = mix(mix(seed.long()) + torch.arange(heads))[:, None, None]
    draws = (mix(base + tokens[:, None]) | 1) * (mix(mix(base) + slots) | 1)
    return draws.int() >= _threshold(share)
