"""Blocks that write an optimizer model. Call one on `parameters()`, inside `empty_base`."""

from abc import abstractmethod
from typing import Any

import onnx

from onnxtrain._core import Error
from onnxtrain.onnxblock import _graph_utils
from onnxtrain.onnxblock.blocks import Block
from onnxtrain.onnxblock.model_accessor import current
from onnxtrain.onnxblock.onnxblock import ForwardBlock, Parameters

_DOMAIN = "com.microsoft"


class ClipGradNorm(Block):
    """Scales the gradients so that their joint L2 norm is at most `max_norm`."""

    def __init__(self, max_norm: float) -> None:
        if not max_norm > 0:
            raise Error(f"max_norm is {max_norm}, but must be above 0")
        self._max_norm = float(max_norm)

    def build(self, gradients_name: str) -> str:
        like = _graph_utils.type_of(self.base, gradients_name, "ClipGradNorm")
        return _add_typed("InplaceClipGradNorm", [gradients_name], like, max_norm=self._max_norm)


class _Optimizer(ForwardBlock):
    # ONNX Runtime feeds these to the model, whether or not its node reads them.
    _moments: tuple[str, ...] = ("first_order_moments",)

    def __init__(self, clip_grad: Block | None = None) -> None:
        if not isinstance(clip_grad, Block | None):
            raise TypeError(f"clip_grad must be a block such as ClipGradNorm(1), not {clip_grad!r}")
        self._clip_grad = clip_grad

    def build(self, parameters: Parameters) -> str:
        trainable, _ = parameters
        if not trainable:
            raise Error("the optimizer has nothing to train. Name an initializer in requires_grad")
        _graph_utils.add_input("learning_rate", _one_number(onnx.TensorProto.FLOAT))
        _graph_utils.add_input("step", _one_number(onnx.TensorProto.INT64))
        element = onnx.helper.make_tensor_type_proto(trainable[0].data_type, None)
        for name in ("params", "gradients", *self._moments):
            _graph_utils.add_input(name, onnx.helper.make_sequence_type_proto(element))
        return self._update(self._clip_grad("gradients") if self._clip_grad else "gradients")

    @abstractmethod
    def _update(self, gradients: str) -> str:
        """Adds the optimizer's node, and returns the flag that it makes."""


class AdamW(_Optimizer):
    """AdamW in the form of Hugging Face, which decays the weights after the update."""

    _moments = ("first_order_moments", "second_order_moments")

    def __init__(
        self,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        clip_grad: Block | None = None,
    ) -> None:
        super().__init__(clip_grad)
        alpha, beta = betas
        self._attributes = {
            "alpha": float(alpha),
            "beta": float(beta),
            "epsilon": float(eps),
            "weight_decay": float(weight_decay),
            "correct_bias": int(bool(bias_correction)),
            "adam_mode": 1,
        }

    def _update(self, gradients: str) -> str:
        inputs = ["learning_rate", "step", "params", gradients, *self._moments]
        flag = _one_number(onnx.TensorProto.BOOL)
        return _add_typed("AdamWOptimizer", inputs, flag, **self._attributes)


class SGD(_Optimizer):
    """Plain gradient descent, with no momentum."""

    def _update(self, gradients: str) -> str:
        flag = _one_number(onnx.TensorProto.BOOL)
        return _add_typed("SGDOptimizerV2", ["learning_rate", "params", gradients], flag)


def _one_number(element_type: int) -> onnx.TypeProto:
    return onnx.helper.make_tensor_type_proto(element_type, [1])


def _add_typed(op: str, inputs: list[str], result: onnx.TypeProto, **attributes: Any) -> str:
    """Adds one of ONNX Runtime's own ops, whose type ONNX cannot infer."""
    model = current().model
    _graph_utils.import_domain(model, _DOMAIN, 1)
    output = _graph_utils.add_node(op, *inputs, domain=_DOMAIN, **attributes)
    model.graph.value_info.append(onnx.ValueInfoProto(name=output, type=result))
    return output
