"""ONNX's standard interface to a runtime, through which its test suite runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from onnx_analysis.runtime._session import InferenceSession


class _PreparedModel(base.BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self.session = session

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a mapping by name, a sequence in the model's order, or its only array."""
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, Sequence) else [inputs]
            inputs = dict(zip((x.name for x in self.session.get_inputs()), given, strict=True))
        results = base.namedtupledict("Outputs", [x.name for x in self.session.get_outputs()])
        return results(*self.session.run(None, inputs))


class Backend(base.Backend):
    """`InferenceSession` as an `onnx.backend.base.Backend`. Each method also takes `fallback`."""

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> base.BackendRep:
        """The model, ready for `run`."""
        if not cls.supports_device(device):
            raise ValueError(f"models run on the CPU, and not on {device}")
        return _PreparedModel(InferenceSession(model, fallback=kwargs.get("fallback", True)))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one node on arrays, in the opset `opset_version` or else the newest."""
        feed = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        helper = onnx.helper
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feed.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        version = (
            kwargs.get("opset_version")
            or onnx.defs.get_schema(node.op_type, node.domain).since_version
        )
        graph = helper.make_graph([node], node.op_type, declared, results)
        model = helper.make_model_gen_version(
            graph, opset_imports=[helper.make_opsetid(node.domain, version)]
        )
        return cls.prepare(model, device, **kwargs).run(feed)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Only the CPU."""
        return device.partition(":")[0] == "CPU"
