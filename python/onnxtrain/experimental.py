"""Gradient graphs straight from PyTorch. It needs the torch package."""

import copy
import io
import os
from collections.abc import Callable
from typing import Any

from onnxtrain._gradient_graph import GradientGraphBuilder

__all__ = ["export_gradient_graph"]


def export_gradient_graph(
    model: Any,
    loss_fn: Callable[[Any, Any], Any],
    example_input: Any,
    example_labels: Any,
    gradient_graph_path: str | os.PathLike[str],
    opset_version: int = 12,
) -> None:
    """Writes a graph of a torch.nn.Module in training mode, its loss and their gradients.

    It takes `input`, `labels` and each parameter by name, with a dynamic batch. It gives `output`,
    `loss` and `<name>_grad` for each parameter that requires a gradient.
    An opset below 16 is raised to 16.
    """
    import torch

    # Tracing in training mode would move the caller's running statistics.
    module = copy.deepcopy(model).train()
    parameters = dict(module.named_parameters())

    def forward(_: Any, batch: Any, labels: Any, *values: Any) -> tuple[Any, Any]:
        traced = dict(zip(parameters.values(), values, strict=True))
        for layer in module.modules():
            for name, parameter in list(layer.named_parameters(recurse=False)):
                layer._parameters[name] = traced[parameter]
        output = module(batch)
        return output, loss_fn(output, labels)

    # The module is no child of this one, so its parameters are traced only as inputs.
    with_loss = type("WithLoss", (torch.nn.Module,), {"forward": forward})()
    exported = io.BytesIO()
    torch.onnx.export(
        with_loss,
        (example_input, example_labels, *(value.detach() for value in parameters.values())),
        exported,
        input_names=["input", "labels", *parameters],
        output_names=["output", "loss"],
        dynamic_axes={name: {0: "batch_size"} for name in ("input", "labels", "output")},
        opset_version=max(opset_version, 16),
        training=torch.onnx.TrainingMode.TRAINING,
        do_constant_folding=False,
        dynamo=False,
    )
    trainable = [name for name, value in parameters.items() if value.requires_grad]
    builder = GradientGraphBuilder(exported.getvalue(), ["loss"], trainable, "loss")
    builder.build()
    builder.save(gradient_graph_path)
