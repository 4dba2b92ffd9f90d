"""The functions of flash-attn 2.8, with the same arguments and meanings, on every backend.

    from torch_ascend_ops.flash_attn import flash_attn_func

Tensors are [batch, tokens, heads, width], or without the batch axis in the varlen forms. Causality
and windows are aligned to the bottom right. Beyond flash-attn, the functions take float32, `sinks`
and pages of any size. `return_attn_probs=True` gives `(out, lse, None)`, and lse is differentiable.
"""

from . import bert_padding, flash_attn_interface, layers  # noqa: F401
from ._functions import *  # noqa: F403
from ._functions import __all__ as __all__

__version__ = "2.8.3"  # The release of flash-attn whose interface this is.
