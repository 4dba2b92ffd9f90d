"""Puts work on the virtual card's streams, through torch_npu's real task queue."""

import atexit
import contextlib
import ctypes
import functools
import itertools
import os
import sys
import traceback
from types import SimpleNamespace

import torch
import torch_npu

_acl = ctypes.CDLL("libascendcl.so")
_acl.card_release.restype = ctypes.c_bool
_run_op_api = ctypes.CDLL(torch_npu._C.__file__)[
    "_ZN6at_npu6native9OpCommand8RunOpApi"
    "ERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEESt8functionIFivEEb"
]
_numbers, _handles = itertools.count(), {}
_once, _captured = {}, {}  # Work by its number. A graph may be replayed at any time.


@contextlib.contextmanager
def plain_torch():
    """Hides what runs inside from whichever modes and transforms the thread happens to be in."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableFuncTorch(),
        torch._C._DisableAutocast(),
        torch.inference_mode(),
    ):
        yield


@ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.POINTER(ctypes.c_char * 4096))
def _run(number, fault):
    try:
        with plain_torch():
            (_captured.get(number) or _once.pop(number))()
    except BaseException as error:
        fault.contents.value = f"{type(error).__name__}: {error}".encode()[:4095]


def _enqueue(function, name, device, *args):
    function.restype = ctypes.c_char_p
    with torch.npu.device(device):
        stream = torch_npu._C._npu_getCurrentStream(torch.npu.current_device())
        if stream not in _handles:
            _handles[stream] = ctypes.c_void_p(torch.npu.current_stream().npu_stream)
        if complaint := function(_run_op_api, name.encode(), _handles[stream], *args):
            raise RuntimeError(complaint.decode(errors="replace"))


def submit(name, device, work):
    """Has the current stream of `device` call `work`, as late as it may."""
    number = next(_numbers)
    with torch.npu.device(device):
        (_captured if torch.npu.is_current_stream_capturing() else _once)[number] = work
    _check_at_exit()
    _enqueue(_acl.card_submit, name, device, _run, ctypes.c_int64(number))


def wait(device):
    torch.npu.current_stream(device).synchronize()


def fill_with_junk(tensor):
    storage = tensor.untyped_storage()
    if storage.nbytes():
        place = ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes())
        _check_at_exit()
        _enqueue(_acl.card_fill_with_junk, "junk", tensor.device, *place)


@contextlib.contextmanager
def held_queue(device, seconds=60):
    """A slow op at the head of the task queue, which ends with the block or after `seconds`.

    Afterwards, `waited` says whether the time ran out, as it does if the block waits for the queue.
    """
    torch.ones(1, device=device)
    torch.npu.synchronize(device)
    _enqueue(_acl.card_hold, "slow op", device, ctypes.c_double(seconds))
    result = SimpleNamespace(waited=None)
    try:
        yield result
    finally:
        result.waited = not _acl.card_release()


@functools.cache
def _check_at_exit():
    """Fails the process for a fault in work that nobody waited for. It runs before torch_npu's."""

    @atexit.register
    def check():
        try:
            for card in {index for _, index, _ in _handles}:
                torch.npu.synchronize(card)
        except RuntimeError:
            traceback.print_exc()
            sys.stdout.flush()
            os._exit(1)
