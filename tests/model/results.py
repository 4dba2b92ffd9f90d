import torch


def results(run, name, x, y=None, *, count, dtype=None, option=0, strict=True):
    """Gives a kernel 4096 bytes each of x and y, and returns its first `count` results."""
    source = torch.zeros(16384 // x.itemsize, dtype=x.dtype)
    source[: x.numel()] = x.flatten()
    if y is not None:
        source.view(torch.uint8)[4096:][: y.nbytes] = y.flatten().view(torch.uint8)
    result = torch.zeros(count, dtype=dtype or x.dtype)
    assert run(name, source, result, option, strict=strict) is None
    return result


def same(actual, expected, rtol=0.0):
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=0, equal_nan=True)
