"""The quickest attention that other libraries have on a CPU.

onnxruntime and OpenVINO take part if they are installed: pip install '.[peers]'. Each gets its own
layout, made before the timing, and torch's number of threads. Their telemetry is off.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

Call = Callable[[], Tensor]


def prefill(query: Tensor, key: Tensor, value: Tensor, causal: bool) -> dict[str, Call]:
    """The optional libraries' calls, for [batch, heads, tokens, width]."""
    peers = {}
    # onnxruntime has no bfloat16 attention on a CPU.
    if _installed("onnxruntime", "onnx") and query.dtype == torch.float32:
        peers["onnxruntime"] = _onnxruntime(query, key, value, causal)
    if _installed("openvino"):
        peers["OpenVINO"] = _openvino(query, key, value, causal)
    return peers


def decoding(query: Tensor, key: Tensor, value: Tensor) -> dict[str, Call]:
    """The heads that share their keys become the queries of one head, which reads them once."""
    folded = query.view(*key.shape[:2], -1, query.shape[3])
    peers = {
        "sdpa with folded heads": partial(scaled_dot_product_attention, folded, key, value),
        **prefill(folded, key, value, causal=False),
    }

    def unfolded(peer: Call) -> Tensor:
        return peer().reshape(query.shape)

    return {name: partial(unfolded, peer) for name, peer in peers.items()}


def _installed(*libraries: str) -> bool:
    return all(map(importlib.util.find_spec, libraries))


def import_without_telemetry(library: str) -> Any:
    """Both libraries report to their makers as they are imported, unless this comes first."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sys.modules["openvino_telemetry"] = None  # OpenVINO falls back on a stub that sends nothing.
    return importlib.import_module(library)


def _onnxruntime(query: Tensor, key: Tensor, value: Tensor, causal: bool) -> Call:
    runtime, onnx = map(import_without_telemetry, ("onnxruntime", "onnx"))
    batch, heads, tokens, _ = query.shape
    inputs = {"query": query.transpose(1, 2).flatten(2), "key": key, "value": value}
    out = query.new_empty(batch, tokens, heads * value.shape[3])
    node = onnx.helper.make_node(
        "MultiHeadAttention",
        list(inputs),
        ["out"],
        domain="com.microsoft",
        num_heads=heads,
        unidirectional=int(causal),
    )
    *given, result = (
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, tensor.shape)
        for name, tensor in (inputs | {"out": out}).items()
    )
    model = onnx.helper.make_model(
        onnx.helper.make_graph([node], "attention", given, [result]),
        opset_imports=[onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid(node.domain, 1)],
        ir_version=10,
    )
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # When a call ends.
    session = runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    arrays = {name: tensor.contiguous().numpy() for name, tensor in inputs.items()}

    def call() -> Tensor:
        (found,) = session.run(None, arrays)
        return torch.from_numpy(found).view(batch, tokens, heads, -1).transpose(1, 2)

    return call


def _openvino(query: Tensor, key: Tensor, value: Tensor, causal: bool) -> Call:
    openvino = import_without_telemetry("openvino")
    element = openvino.Type.f32 if query.dtype == torch.float32 else openvino.Type.bf16
    inputs, out = (query, key, value), torch.empty_like(query)
    parameters = [openvino.opset13.parameter(list(tensor.shape), element) for tensor in inputs]
    node = openvino.opset13.scaled_dot_product_attention(*parameters, causal=causal)
    options = {
        "INFERENCE_PRECISION_HINT": element,  # Or it may compute float32 in bfloat16.
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_CPU_PINNING": False,
    }
    compiled = openvino.Core().compile_model(openvino.Model([node], parameters), "CPU", options)
    request = compiled.create_infer_request()

    def shared(tensor: Tensor) -> Any:
        array = tensor.view(torch.uint8).numpy()
        return openvino.Tensor(array, openvino.Shape(tensor.shape), element)

    request.set_input_tensors(dict(enumerate(map(shared, inputs))))
    request.set_output_tensor(shared(out))

    def call(_kept_alive: Any = inputs) -> Tensor:
        request.infer(share_outputs=True)
        return out

    return call
