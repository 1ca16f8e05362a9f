"""Writes ORT Training's artifacts for MODEL and its TRAINABLE names to the current folder."""

import sys

import onnx

from system_ort import skip_training_package_init

PYTORCH_ADAM_MODE = 0


def flatten_logits(model: onnx.ModelProto) -> None:
    """ORT's loss block declares the classes last but reads them on axis 1. A matrix suits both."""
    logits = model.graph.output[0]
    if len(logits.type.tensor_type.shape.dim) > 2:
        model.graph.node.append(onnx.helper.make_node("Flatten", [logits.name], ["rows"], axis=2))
        shape = ["tokens", "classes"]
        logits.CopyFrom(onnx.helper.make_tensor_value_info("rows", onnx.TensorProto.FLOAT, shape))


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
    artifacts.generate_artifacts(
        model,
        requires_grad=list(trainable),
        frozen_params=[t.name for t in model.graph.initializer if "running_" in t.name],
        loss=artifacts.LossType.CrossEntropyLoss,
        optimizer=PyTorchAdamW(eps=1e-8, weight_decay=1e-2),
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
