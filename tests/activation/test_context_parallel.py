"""torch's context_parallel under activate(), on two gloo ranks."""

import datetime
import os

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F

from tests.attention.oracle import oracle
from torch_ascend_ops import activate

from .watch import BOTH_PASSES, assert_agree, launches


def run_rank(rank, store):
    from torch.distributed.tensor.experimental import context_parallel
    from torch.distributed.tensor.experimental._attention import _cp_options

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=120), 2, rank)
    mesh = dist.init_device_mesh("cpu", (2,))
    activate()
    for balanced, is_causal in (True, True), (True, False), (False, True):
        _cp_options.enable_load_balance = balanced
        torch.manual_seed(0)
        q, k, v, grad = (torch.randn(2, heads, 16, 8) for heads in (4, 2, 2, 4))
        options = {"is_causal": is_causal, "enable_gqa": True, "scale": 0.5}
        exact = [t.double().requires_grad_() for t in (q, k, v)]
        out = oracle(*exact, **options)[0]
        expected = [out.detach(), *torch.autograd.grad(out, exact, grad.double())]
        buffers = [q, k, v, grad, *expected]  # torch cuts each down to this rank's tokens.
        with context_parallel(mesh, buffers=buffers, buffer_seq_dims=[2] * 8), launches() as seen:
            inputs = [t.clone().requires_grad_() for t in (q, k, v)]
            out = F.scaled_dot_product_attention(*inputs, **options)
            assert_agree([out, *torch.autograd.grad(out, inputs, grad)], expected)
            assert (set(seen), out.shape[2]) == (BOTH_PASSES, 8)
            with pytest.raises(NotImplementedError, match="does not support dropout"):
                F.scaled_dot_product_attention(q, q, q, dropout_p=0.1)
            with pytest.raises(NotImplementedError, match="does not support an attn_mask"):
                F.scaled_dot_product_attention(q, q, q, torch.zeros(2, 4, 8, 8))
    dist.destroy_process_group()


@pytest.mark.skipif(torch.__version__ < "2.9", reason="torch has no hook for it")
def test_each_rank_gets_its_slice_of_the_whole_result(tmp_path):
    mp.spawn(run_rank, (tmp_path / "store",), 2)
