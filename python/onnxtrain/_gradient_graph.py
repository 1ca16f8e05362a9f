"""Gradient graphs in standard ONNX ops, under the names that ONNX Runtime Training gives them."""

import os
from collections.abc import Iterable
from pathlib import Path

from onnxtrain import _core


def _sorted_names(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else sorted(set(names))


class GradientGraphBuilder:
    """Appends to a model the gradients of its outputs `y` with respect to `x`.

    Each `x`, an input or an initializer, gets the output `<x>_grad`. The loss's own gradient is
    one, and each other `y` takes its own as the input `<y>_grad`. No gradient flows through the
    tensors in `stop_gradient`. `options`, a SessionOptions, has no bearing on the graph.
    """

    def __init__(
        self,
        serialized_model: bytes,
        y_node_arg_names: Iterable[str],
        x_node_arg_names: Iterable[str],
        loss_node_arg_name: str,
        options: object = None,
        *,
        stop_gradient: Iterable[str] = (),
    ) -> None:
        self._forward = self._model = serialized_model
        self._outputs = _sorted_names(y_node_arg_names)
        self._inputs = _sorted_names(x_node_arg_names)
        self._loss = loss_node_arg_name
        self._stop_gradient = _sorted_names(stop_gradient)

    def build(self) -> None:
        self._model = _core.build_gradient_graph(
            self._forward, self._outputs, self._inputs, self._loss, self._stop_gradient
        )

    def get_model(self) -> bytes:
        """Returns the serialized model, which has its gradients once `build` has run."""
        return self._model

    def save(self, path: str | os.PathLike[str]) -> None:
        target = Path(path).resolve()
        partial = target.with_name(f"{target.name}.{os.urandom(4).hex()}.tmp")
        try:
            partial.write_bytes(self._model)
            partial.replace(target)
        except OSError as error:
            partial.unlink(missing_ok=True)
            message = f"cannot write '{path}': {error.strerror}. Check its folder"
            raise _core.Error(message) from error


def get_optimized_model(
    serialized_model: bytes, requires_grad: Iterable[str] = (), options: object = None
) -> bytes:
    """Returns the model as GradientGraphBuilder prepares it, still in standard ops.

    Functions are inlined, an opset below 16 is raised and unused nodes are dropped. Nothing is
    fused or folded, so every initializer survives, whether or not it is in `requires_grad`.
    """
    return _core.prepare_forward_graph(serialized_model)
