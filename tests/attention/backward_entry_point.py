"""Calls the backward's entry point, and compares it with autograd in float64.

A problem is as in entry_point.py, with these further keys:
    gradient_steps   like the other two lists
    summed           for each of the program's sums, the number of the operand whose gradient it is
    deterministic
"""

import torch

from torch_ascend_ops._runtime.launch import kernels

from .entry_point import _broadcast, contract, problem_fields

INPUTS = ("query", "key", "value")


def exact(problem):
    """The entry point's further inputs by name, and the three gradients and the sums."""
    leaves = {name: problem[name].double().requires_grad_() for name in INPUTS}
    operands = list(problem.get("operands", ()))
    for i in problem.get("summed", ()):
        operands[i] = operands[i].double().requires_grad_()
    out, lse, *_ = contract(problem | leaves | {"operands": operands})
    generator, dtype = torch.Generator().manual_seed(0), problem["query"].dtype
    given = {
        "out": out.detach().to(dtype),
        "lse": lse.detach().float(),
        "grad_out": torch.randn(out.shape, generator=generator).to(dtype),
        "grad_lse": torch.randn(lse.shape, generator=generator),
    }
    # The kernel takes delta from the rounded output. With that allowed for, sums are float32's.
    grad_out = given["grad_out"].double()
    grad_lse = given["grad_lse"] + (grad_out * (out.detach() - given["out"])).sum(-1)
    inputs = [*leaves.values(), *(operands[i] for i in problem.get("summed", ()))]
    return given, torch.autograd.grad((out, lse), inputs, (grad_out, grad_lse))


def launch(backend, device, problem, given):
    """The three gradients, which start out as 7s, and the sums, with their operands' strides."""
    like = problem.get("gradients_like", problem)
    order = torch.preserve_format if like is not problem else torch.contiguous_format
    grads = [torch.full_like(like[name], 7, device=device, memory_format=order) for name in INPUTS]
    sums = [
        torch.zeros_like(problem["operands"][i], dtype=torch.float32, device=device)
        for i in problem.get("summed", ())
    ]
    kernels[backend].attention_backward(
        **problem_fields(backend, device, problem, problem.get("gradient_steps", ())),
        **dict.fromkeys(("grad_lse", "weight_sums"))
        | {name: tensor.to(device) for name, tensor in given.items()},
        **{f"grad_{name}": grad for name, grad in zip(INPUTS, grads, strict=True)},
        deterministic=problem.get("deterministic", False),
        delta=torch.empty_like(given["lse"], device=device),
        sums=[_broadcast(total, 4) for total in sums],
    )
    return [tensor.cpu() for tensor in (*grads, *sums)]


def assert_near(actual, expected):
    """A gradient has rounded terms and is rounded itself. A sum has only float32's errors."""
    for n, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        unit = 1e-4 if got.dtype == torch.float32 else 2 * torch.finfo(got.dtype).eps
        torch.testing.assert_close(
            got.double(),
            wanted,
            rtol=0,
            atol=unit * float(wanted.nan_to_num().abs().max()),
            equal_nan=True,
            msg=lambda text, n=n: f"result {n}: {text}",
        )


def check(backend, device, problem):
    given, expected = exact(problem)
    assert_near(launch(backend, device, problem, given), expected)
