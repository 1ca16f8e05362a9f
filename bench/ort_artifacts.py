"""Writes ORT Training's artifacts for MODEL and its TRAINABLE names to the current folder."""

import sys

import onnx

from system_ort import skip_training_package_init

PYTORCH_ADAM_MODE = 0
# ORT's gradients fail without these optional outputs, which the exporter leaves out.
OUTPUTS_FOR_GRADIENTS = {"LayerNormalization": ["mean", "inverse_deviation"], "Dropout": ["mask"]}


def flatten_logits(model: onnx.ModelProto) -> None:
    """ORT's loss block declares the classes last but reads them on axis 1. A matrix suits both."""
    logits = model.graph.output[0]
    if len(logits.type.tensor_type.shape.dim) > 2:
        model.graph.node.append(onnx.helper.make_node("Flatten", [logits.name], ["rows"], axis=2))
        shape = ["tokens", "classes"]
        logits.CopyFrom(onnx.helper.make_tensor_value_info("rows", onnx.TensorProto.FLOAT, shape))


def add_optional_outputs(model: onnx.ModelProto) -> None:
    for node in model.graph.node:
        if len(node.output) == 1:
            names = OUTPUTS_FOR_GRADIENTS.get(node.op_type, [])
            node.output.extend([f"{node.output[0]}/{name}" for name in names])


def main(path: str, *trainable: str) -> None:
    skip_training_package_init()
    from onnxruntime.training import artifacts, onnxblock

    class PyTorchAdamW(onnxblock.optim.AdamW):
        def build(self, parameters: object) -> str:
            updated = super().build(parameters)
            attributes = self.base.graph.node[-1].attribute
            next(a for a in attributes if a.name == "adam_mode").i = PYTORCH_ADAM_MODE
            return updated

    model = onnx.load(path)
    flatten_logits(model)
    add_optional_outputs(model)
    artifacts.generate_artifacts(
        model,
        requires_grad=list(trainable),
        frozen_params=[t.name for t in model.graph.initializer if t.name not in trainable],
        loss=artifacts.LossType.CrossEntropyLoss,
        optimizer=PyTorchAdamW(eps=1e-8, weight_decay=1e-2),
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
