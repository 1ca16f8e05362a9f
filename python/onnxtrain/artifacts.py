"""Writes the files that `onnxtrain.api`, and ONNX Runtime Training, train from."""

import os
import shlex
import warnings
from collections.abc import Iterable
from enum import Enum
from typing import TYPE_CHECKING, Any

from onnxtrain import _core
from onnxtrain._core import Error
from onnxtrain._step_options import pattern_list
from onnxtrain._trainer import FilePath, _ModelProto
from onnxtrain.custom_ops import register_custom_ops_library

if TYPE_CHECKING:
    from onnxtrain.onnxblock import Block


class LossType(Enum):
    """The mean loss against a new input: `labels` for cross-entropy, and otherwise `target`."""

    MSELoss = 1
    CrossEntropyLoss = 2
    BCEWithLogitsLoss = 3
    L1Loss = 4


class OptimType(Enum):
    """An optimizer with the default settings of its block in `onnxblock.optim`."""

    AdamW = 1
    SGD = 2


def generate_artifacts(
    model: FilePath | bytes | _ModelProto,
    requires_grad: Iterable[str] | None = None,
    frozen_params: Iterable[str] | None = None,
    loss: "LossType | Block | FilePath | bytes | _ModelProto | None" = None,
    optimizer: "OptimType | Block | None" = None,
    artifact_directory: FilePath | bytes | None = None,
    prefix: str = "",
    ort_format: bool = False,
    custom_op_library: FilePath | bytes | None = None,
    additional_output_names: Iterable[str] | None = None,
    nominal_checkpoint: bool = False,
    loss_input_names: Iterable[str] | None = None,
    *,
    stop_gradient: Iterable[str] | None = None,
    **unknown: Any,
) -> None:
    """Writes training_model.onnx, eval_model.onnx, checkpoint and optimizer_model.onnx.

    Only a ModelProto, a block or a loss graph needs the onnx package.

    Args:
        model: A path, the bytes of a file, or an `onnx.ModelProto`, which does not change.
        requires_grad: The initializers that train.
        frozen_params: Those that the checkpoint holds but that do not train.
        loss: A `LossType`, a block, or an ONNX model as `onnxblock.loss.GraphLoss` takes it.
            Without one, the model's first output is the loss.
        optimizer: An `OptimType` or a block. Without one, no optimizer model is written.
        artifact_directory: By default, the current one.
        prefix: Goes before each file's name.
        ort_format: Refused, since only ONNX Runtime writes that format.
        custom_op_library: Is passed to `register_custom_ops_library`.
        additional_output_names: Values that the two models give after the loss.
        nominal_checkpoint: Also writes a checkpoint without the weights.
        loss_input_names: The values that the loss reads. By default, the model's outputs.
        stop_gradient: Values through which no gradient flows.
    """
    directory = os.fsdecode(artifact_directory or ".")
    if ort_format:
        raise Error(
            "ort_format=True is not supported, since only ONNX Runtime writes .ort files. Leave it "
            "out, and then run `python -m onnxruntime.tools.convert_onnx_models_to_ort "
            f"{shlex.quote(directory)} --optimization_style Fixed` "
            "where onnxruntime-training is installed"
        )
    if unknown:
        warnings.warn(f"generate_artifacts ignores the unknown {sorted(unknown)}", stacklevel=2)
    if custom_op_library is not None:
        register_custom_ops_library(custom_op_library)

    options = _core.ArtifactOptions()
    options.requires_grad = _names(requires_grad)
    options.frozen_params = _names(frozen_params)
    options.loss = loss.value if isinstance(loss, LossType) else None
    options.optimizer = optimizer.value if isinstance(optimizer, OptimType) else None
    options.directory = directory
    options.prefix = prefix
    options.additional_output_names = _names(additional_output_names)
    options.nominal_checkpoint = bool(nominal_checkpoint)
    options.loss_input_names = _names(loss_input_names)
    options.stop_gradient = _names(stop_gradient)
    own_loss = None if isinstance(loss, LossType) else loss
    own_optimizer = None if isinstance(optimizer, OptimType) else optimizer
    for message in _generate(model, own_loss, own_optimizer, options):
        warnings.warn(message, stacklevel=2)


def _generate(
    model: object, loss: object, optimizer: object, options: _core.ArtifactOptions
) -> list[str]:
    if loss is None and optimizer is None and isinstance(model, str | os.PathLike | bytes):
        return _core.generate_artifacts(model, options)
    from onnxtrain.onnxblock._for_artifacts import with_blocks

    with with_blocks(model, loss, optimizer, options) as source:
        return _core.generate_artifacts(source, options)


def _names(names: Iterable[str] | None) -> list[str]:
    return [] if names is None else pattern_list(names)
