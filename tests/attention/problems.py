"""Problems for torch.ops.ascend.fused_attention, and their answers in float64.

A problem is a dict of the op's keyword arguments, on the CPU. Whatever lies outside its sequences
is NaN or a wild index. Nothing here uses the package, but for the call in `fused`.
"""

import math
import random

import torch

QUERY_FORMS = ("dense", "packed")
KEY_FORMS = ("dense", "ranges", "packed", "paged")
OPTIONS = ("scale", "band", "softcap", "alibi", "sinks", "mask")
WILD = 2**31 - 1


def make_problem(
    q_lens,
    k_lens,
    *,
    heads=2,
    key_heads=1,
    width=16,
    value_width=None,
    dtype=torch.float32,
    queries="dense",
    keys="dense",
    page=16,
    strided=False,
    **options,
):
    """Sequences of these lengths, which a dense form needs equal. `options` are passed on."""
    count, problem = len(q_lens), dict(options)

    def tensor(batch, heads, tokens, columns):
        if not strided:
            return torch.randn(batch, heads, tokens, columns).to(dtype)
        wider = torch.full((batch, tokens + 1, heads, columns + 3), math.nan, dtype=dtype)
        return wider[:, 1:, :, 1:-2].normal_().transpose(1, 2)

    def bounds(lengths):
        return torch.tensor([1, *lengths]).cumsum(0).int()

    if queries == "dense":
        (tokens,) = set(q_lens)
        query = tensor(count, heads, tokens, width)
    else:
        query = tensor(1, heads, sum(q_lens) + 3, width)
        query[:, :, :1] = query[:, :, -2:] = math.nan
        problem["query_bounds"] = bounds(q_lens)

    if keys == "dense":
        (tokens,) = set(k_lens)
        batch = count
    elif keys == "packed":
        batch, tokens = 1, sum(k_lens) + 3
        problem["key_bounds"] = bounds(k_lens)
    else:
        begins = torch.randint(0, 6, (count,)) * (torch.rand(()) < 0.5)
        ends = begins + torch.tensor(k_lens)
        problem |= {"key_begins": begins.int() if begins.any() else None, "key_ends": ends.int()}
        batch, tokens = count, int(ends.max()) + 2
        if keys == "paged":
            columns = -(-tokens // page)
            batch, tokens = count * columns + 1, page
            table = torch.randperm(batch)[1:].view(count, columns)
            table[-1, 0] = table[0, 0]  # A shared prefix.
            first = torch.arange(columns) * page
            unused = (first >= ends[:, None]) | (first + page <= begins[:, None])
            problem["block_table"] = table.masked_fill(unused, WILD).int()
    key, value = (tensor(batch, key_heads, tokens, n) for n in (width, value_width or width))
    problem |= {"query": query, "key": key, "value": value}

    unused = torch.ones(batch, tokens, dtype=torch.bool)
    for *_, entries, places in sequences(problem):
        unused[entries, places] = False
    key.transpose(1, 2)[unused] = value.transpose(1, 2)[unused] = math.nan
    return problem


def random_problem(
    seed,
    *,
    dtypes=(torch.float32, torch.float16, torch.bfloat16),
    max_queries=40,
    max_keys=70,
    widths=(1, 5, 8, 16, 24, 64),
    pages=(1, 3, 16, 32),
    queries=QUERY_FORMS,
    keys=KEY_FORMS,
    options=OPTIONS,
):
    """Any of the given forms, with about a third of the given options."""
    torch.manual_seed(seed)
    draw = random.Random(seed)
    count, key_heads = draw.randint(1, 3), draw.randint(1, 2)
    heads, dtype = key_heads * draw.choice((1, 1, 2, 3)), draw.choice(dtypes)
    queries, keys, width = draw.choice(queries), draw.choice(keys), draw.choice(widths)

    def lengths(form, most):
        if form == "dense":
            return [draw.choice((1, draw.randint(1, most), draw.randint(1, most)))] * count
        return [draw.choice((0, 1, most, *draw.choices(range(most), k=4))) for _ in range(count)]

    problem = make_problem(
        lengths(queries, max_queries),
        lengths(keys, max_keys),
        heads=heads,
        key_heads=key_heads,
        width=width,
        value_width=draw.choice((width, draw.choice(widths))),
        dtype=dtype,
        queries=queries,
        keys=keys,
        page=draw.choice(pages),
        strided=draw.random() < 0.4,
        align_ends=draw.random() < 0.5,
        tokens_first=draw.random() < 0.5,
    )
    chosen = {name for name in options if draw.random() < (0.6 if name == "band" else 0.3)}
    if "scale" in chosen:
        problem["scale"] = draw.choice((0.5, -0.25, 0.0))
    if "band" in chosen:
        problem["max_diagonal"] = draw.choice((0, 0, None, draw.randint(-5, max_keys // 2)))
        problem["min_diagonal"] = draw.choice((None, -draw.randint(-2, max_keys // 2)))
    if "softcap" in chosen:
        problem["softcap"] = draw.choice((1.5, 30.0))
    if "alibi" in chosen:
        problem["alibi_slopes"] = torch.rand(draw.choice((1, count)), heads) / 4
        problem["alibi_diagonal"] = draw.choice((0, draw.randint(-9, 9)))
    if "sinks" in chosen:
        problem["sinks"] = 2 * torch.randn(heads) + (torch.rand(heads) < 0.8).log()
    if "mask" in chosen:
        shape = [draw.choice((n, n, 1)) for n in problem["query"].shape[:3]]
        visible = torch.rand(*shape, slots(problem)) < draw.choice((0.1, 0.7))
        additive = (torch.randn(visible.shape) + visible.log()).to(
            draw.choice((dtype, torch.float32))
        )
        problem["mask"] = draw.choice((visible, additive))
    return problem


def slots(problem):
    table = problem.get("block_table")
    return problem["key"].size(2) * (1 if table is None else table.size(1))


def sequences(problem):
    """For each: query's batch entry and tokens, its slots, and their entries and tokens in key."""
    get, (batch, _, q_tokens, _) = problem.get, problem["query"].shape
    q_bounds, k_bounds, table = get("query_bounds"), get("key_bounds"), get("block_table")
    for n in range(batch if q_bounds is None else len(q_bounds) - 1):
        rows = torch.arange(q_tokens) if q_bounds is None else torch.arange(*q_bounds[n : n + 2])
        if k_bounds is None:
            begin = 0 if get("key_begins") is None else get("key_begins")[n]
            end = slots(problem) if get("key_ends") is None else get("key_ends")[n]
        else:
            begin, end = k_bounds[n : n + 2]
        cols, page = torch.arange(int(begin), int(end)), problem["key"].size(2)
        if table is None:
            entries, places = torch.full_like(cols, n if k_bounds is None else 0), cols
        else:
            entries, places = table[n][cols // page].long(), cols % page
        yield n if q_bounds is None else 0, rows.long(), cols, entries, places


def formula(problem, dtype=torch.float64):
    """(out, lse) by the definition, with every step but the softmax rounded to `dtype`."""
    get, wide = problem.get, torch.promote_types(dtype, torch.float32)
    query, key, value = (problem[name].to(dtype) for name in ("query", "key", "value"))
    batch, heads, tokens, width = query.shape
    out = query.new_zeros(batch, heads, tokens, value.size(3))
    lse = torch.full((batch, heads, tokens), -math.inf, dtype=wide)
    for n, (entry, rows, cols, entries, places) in enumerate(sequences(problem)):
        k, v = (
            t[entries, :, places].transpose(0, 1).repeat_interleave(heads // t.size(1), 0)
            for t in (key, value)
        )
        scores = query[entry][:, rows] @ k.mT
        scores = scores * (width**-0.5 if get("scale") is None else get("scale"))
        shift = len(cols) - len(rows) if get("align_ends") else 0
        diagonal = torch.arange(len(cols)) - torch.arange(len(rows))[:, None] - shift
        if softcap := get("softcap"):
            scores = softcap * torch.tanh(scores / softcap)
        if (slopes := get("alibi_slopes")) is not None:
            distance = (diagonal - get("alibi_diagonal", 0)).abs()
            slope = slopes[n % len(slopes), :, None, None].to(wide)
            scores = scores - (slope * distance).to(dtype)
        if (mask := get("mask")) is not None:
            mask = mask.expand(batch, heads, tokens, slots(problem))[entry][:, rows][..., cols]
            boolean = mask.dtype == torch.bool
            scores = scores.masked_fill(~mask, -math.inf) if boolean else scores + mask.to(dtype)
        if get("min_diagonal") is not None:
            scores = scores.masked_fill(diagonal < get("min_diagonal"), -math.inf)
        if get("max_diagonal") is not None:
            scores = scores.masked_fill(diagonal > get("max_diagonal"), -math.inf)

        sinks = torch.full((heads,), -math.inf) if get("sinks") is None else get("sinks")
        sinks = sinks.to(wide)[:, None, None].expand(heads, len(rows), 1)
        logits = torch.cat([scores.to(wide), sinks], -1)
        blind = (logits == -math.inf).all(-1, keepdim=True)
        logits = logits.masked_fill(blind, 0)
        out[entry, :, rows] = logits.softmax(-1).masked_fill(blind, 0)[..., :-1].to(dtype) @ v
        lse[entry, :, rows] = logits.logsumexp(-1).masked_fill(blind[..., 0], -math.inf)
    return out, lse


def fused(problem):
    """(out, lse) from the op."""
    return torch.ops.ascend.fused_attention(**problem)[:2]


def to_device(problem, device):
    """Keeps the strides."""

    def moved(t):
        whole = t.new_empty(0).set_(t.untyped_storage()).to(device)
        return whole.as_strided(t.shape, t.stride(), t.storage_offset())

    return {name: moved(t) if torch.is_tensor(t) else t for name, t in problem.items()}


def results(function, problem, gradients, dtype=None):
    """out, lse and the named inputs' gradients for fixed, uneven output gradients, by name."""
    names = [name for name in gradients if torch.is_tensor(problem.get(name))]
    names = [name for name in names if problem[name].is_floating_point()]
    leaves = {name: problem[name].detach().to(dtype).requires_grad_() for name in names}
    outputs = function(problem | leaves)
    found = dict(zip(("out", "lse"), outputs, strict=True))
    if leaves:
        # Eighths are exact in every dtype, so both sides of a comparison get the same values.
        weights = [
            ((torch.arange(t.numel()) * 7 % 17 - 8) / 8).view(t.shape).to(t) for t in outputs
        ]
        grads = torch.autograd.grad(outputs, [*leaves.values()], weights, materialize_grads=True)
        found |= {f"grad_{name}": grad for name, grad in zip(names, grads, strict=True)}
    return {name: tensor.detach().cpu() for name, tensor in found.items()}


def check_problem(problem, device="cpu", gradients=("query", "key", "value", "sinks"), run=fused):
    """Compares the op with float64. `gradients=()` checks the forward alone.

    16-bit results may be off by twice the error of the plain formula in that type, and gradients by
    three times, beside their own rounding.
    """
    dtype = problem["query"].dtype
    actual = results(run, to_device(problem, device), gradients)
    exact = results(formula, problem, gradients, torch.float64)
    plain = results(lambda p: formula(p, dtype), problem, gradients) if dtype.itemsize == 2 else {}
    assert_within_bounds(actual, exact, plain, dtype, describe(problem))


def assert_within_bounds(actual, exact, plain, dtype, description):
    """Each is a dict of `results`. `plain` is empty unless dtype has 16 bits."""
    for name, expected in exact.items():
        finite = expected.nan_to_num(0, 0, 0)
        size = float(finite.abs().max()) if finite.numel() else 0
        tolerance = (1e-12 if dtype == torch.float64 else 1e-5) * (1 + size)
        if plain and name != "lse" and finite.numel():
            error = float((plain[name] - expected).nan_to_num(0, 0, 0).abs().max())
            rounding = torch.finfo(dtype).eps / 2 * size
            tolerance += (2 if name == "out" else 3) * max(error, rounding)
        torch.testing.assert_close(
            actual[name].double(),
            expected,
            rtol=0,
            atol=tolerance,
            equal_nan=True,
            msg=lambda text, name=name: f"{name}: {text}\n{description}",
        )


def describe(problem):
    def short(t):
        if not torch.is_tensor(t):
            return t
        return t.tolist() if t.dtype == torch.int32 else f"{t.dtype}{list(t.shape)}"

    return ", ".join(f"{name}={short(t)}" for name, t in problem.items() if t is not None)
