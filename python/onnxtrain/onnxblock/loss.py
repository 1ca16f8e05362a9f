"""Blocks that add a loss. A target that the model does not have yet becomes a new input."""

import onnx
from numpy.typing import ArrayLike

from onnxtrain._core import Error
from onnxtrain.onnxblock import _graph_utils
from onnxtrain.onnxblock._graph_loss import GraphLoss
from onnxtrain.onnxblock._graph_utils import add_constant, add_node, axes_of, node_arg_exists
from onnxtrain.onnxblock.blocks import Block

__all__ = ["BCEWithLogitsLoss", "CrossEntropyLoss", "GraphLoss", "L1Loss", "MSELoss"]


class _Loss(Block):
    def __init__(self, reduction: str = "mean") -> None:
        if reduction not in ("mean", "sum", "none"):
            raise Error(f"reduction is {reduction!r}, but must be 'mean', 'sum' or 'none'")
        self._reduction = reduction

    def _type_of(self, name: str) -> onnx.TypeProto:
        return _graph_utils.type_of(self.base, name, type(self).__name__)

    def _target(self, name: str, like: str) -> str:
        if node_arg_exists(self.base, name):
            return name
        return _graph_utils.add_input(name, self._type_of(like))

    def _constant(self, token: str, value: ArrayLike, beside: str) -> str:
        return add_constant(token, value, self._type_of(beside).tensor_type.elem_type)

    def _reduced(self, losses: str) -> str:
        if self._reduction == "none":
            return losses
        return add_node(
            "ReduceSum" if self._reduction == "sum" else "ReduceMean", losses, keepdims=0
        )


class MSELoss(_Loss):
    """The squared difference. `reduction` is "mean", "sum" or "none", over all elements."""

    def build(self, loss_input_name: str, target_name: str = "target") -> str:
        difference = add_node("Sub", loss_input_name, self._target(target_name, loss_input_name))
        return self._reduced(add_node("Mul", difference, difference))


class L1Loss(_Loss):
    """The absolute difference. `reduction` is "mean", "sum" or "none", over all elements."""

    def build(self, loss_input_name: str, target_name: str = "target") -> str:
        difference = add_node("Sub", loss_input_name, self._target(target_name, loss_input_name))
        return self._reduced(add_node("Abs", difference))


class BCEWithLogitsLoss(_Loss):
    """As torch.nn.BCEWithLogitsLoss, and finite for logits of any size."""

    def __init__(
        self,
        weight: ArrayLike | None = None,
        reduction: str = "mean",
        pos_weight: ArrayLike | None = None,
    ) -> None:
        super().__init__(reduction)
        self._weight = weight
        self._pos_weight = pos_weight

    def build(self, loss_input_name: str, target_name: str = "target") -> str:
        logits = loss_input_name
        target = self._target(target_name, logits)
        # Softplus(-x) is -log(sigmoid(x)), without the rounding to 0 in between.
        positive = add_node("Mul", target, add_node("Softplus", add_node("Neg", logits)))
        if self._pos_weight is not None:
            factor = self._constant("bceloss.pos_weight", self._pos_weight, logits)
            positive = add_node("Mul", positive, factor)
        rest = add_node("Sub", self._constant("bceloss.one", 1, logits), target)
        losses = add_node("Add", positive, add_node("Mul", rest, add_node("Softplus", logits)))
        if self._weight is not None:
            losses = add_node("Mul", losses, self._constant("bceloss.weight", self._weight, logits))
        return self._reduced(losses)


class CrossEntropyLoss(_Loss):
    """Cross-entropy of scores against int64 labels. `weight` has a number for each class.

    The classes are on the last axis, or on axis 1 if the model's own labels fit only that, or if
    only that has a fixed size.
    """

    def __init__(
        self,
        weight: ArrayLike | None = None,
        reduction: str = "mean",
        ignore_index: int | None = None,
    ) -> None:
        super().__init__(reduction)
        self._weight = weight
        self._ignore_index = ignore_index

    def build(self, scores_input_name: str, labels_name: str = "labels") -> str:
        if (_graph_utils.opset_of(self.base) or 0) < 12:
            raise Error(
                "CrossEntropyLoss needs a model of opset 12 or later. Update it with "
                "onnx.version_converter, or use LossType.CrossEntropyLoss, which does so itself"
            )
        scores = scores_input_name
        axes = axes_of(self._type_of(scores))
        if axes is None or len(axes) < 2:
            raise Error(
                f"CrossEntropyLoss needs scores with a batch axis and a class axis, but the shape "
                f"of '{scores}' is {'not known' if axes is None else axes}. Declare or reshape it"
            )
        classes_second = len(axes) == 2 or self._has_classes_second(axes, labels_name)
        if not node_arg_exists(self.base, labels_name):
            others = [axes[0], *axes[2:]] if classes_second else axes[:-1]
            shape = [None if axis == "" else axis for axis in others]
            labels = onnx.helper.make_tensor_type_proto(onnx.TensorProto.INT64, shape)
            _graph_utils.add_input(labels_name, labels)
        weight = (
            [] if self._weight is None else [self._constant("celoss.weight", self._weight, scores)]
        )
        if not classes_second:
            scores = add_node(
                "Transpose", scores, perm=[0, len(axes) - 1, *range(1, len(axes) - 1)]
            )
        return add_node(
            "SoftmaxCrossEntropyLoss",
            scores,
            labels_name,
            *weight,
            extra_outputs=["log_prob"],
            reduction=self._reduction,
            ignore_index=self._ignore_index,
        )

    def _has_classes_second(self, scores: list[int | str], labels_name: str) -> bool:
        if node_arg_exists(self.base, labels_name) and (
            labels := axes_of(self._type_of(labels_name))
        ):
            second, last = _agree(labels, [scores[0], *scores[2:]]), _agree(labels, scores[:-1])
            if second != last:
                return second > last
        return isinstance(scores[1], int) and not isinstance(scores[-1], int)


def _agree(a: list[int | str], b: list[int | str]) -> int:
    return sum(x == y != "" for x, y in zip(a, b, strict=False))
