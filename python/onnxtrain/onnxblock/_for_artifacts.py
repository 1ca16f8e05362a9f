"""Turns the blocks that `generate_artifacts` is given into models for the engine."""

import inspect
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx

from onnxtrain import _core
from onnxtrain._core import Error
from onnxtrain._protos import load_model, staged
from onnxtrain.onnxblock._graph_utils import as_names, opset_of, register_graph_outputs
from onnxtrain.onnxblock.blocks import Block
from onnxtrain.onnxblock.loss import GraphLoss
from onnxtrain.onnxblock.model_accessor import NEWEST_OPSET, base, empty_base
from onnxtrain.onnxblock.onnxblock import ForwardBlock, TrainingBlock


@contextmanager
def with_blocks(
    model: Any, loss: Any, optimizer: Any, options: _core.ArtifactOptions
) -> Iterator[bytes | Path]:
    """Gives the model with any `loss` joined to it, and puts any `optimizer` into `options`."""
    path = model if isinstance(model, str | os.PathLike) else None
    if path is not None:
        _check_spared(Path(path), options)
    with base(load_model(model, load_external_data=False), path) as accessor:
        if loss is not None:
            _add_loss(accessor.model, loss, options.loss_input_names)
            options.loss_input_names = []
    if optimizer is not None:
        options.set_optimizer_model(_optimizer_model(accessor.model, optimizer, options))
    with staged(accessor.model, accessor.folder) as source:
        yield source


def _check_spared(path: Path, options: _core.ArtifactOptions) -> None:
    """The engine is given a copy, so it cannot tell that it would replace the model itself."""
    for name in ("training_model.onnx", "eval_model.onnx", "optimizer_model.onnx"):
        if Path(options.directory, options.prefix + name).resolve() == path.resolve():
            raise Error(
                f"cannot write '{path}': it is the model. Choose another directory or prefix"
            )


def _add_loss(model: onnx.ModelProto, loss: object, chosen: Sequence[str]) -> None:
    if isinstance(loss, TrainingBlock):
        raise TypeError("the loss must not be a TrainingBlock. Derive it from onnxblock.Block")
    if not isinstance(loss, Block | onnx.ModelProto | str | os.PathLike | bytes):
        raise TypeError(f"loss must be a LossType, a block or an ONNX model, not {loss!r}")
    block = loss if isinstance(loss, Block) else GraphLoss(loss)
    outputs = [port.name for port in model.graph.output]
    if not chosen and isinstance(block, GraphLoss) and set(outputs) & set(block.input_names):
        returned = block(**{name: name for name in outputs if name in block.input_names})
    else:
        returned = block(*_arguments_for(block, chosen, outputs))
    register_graph_outputs(model, as_names(returned, block))


def _arguments_for(block: Block, chosen: Sequence[str], outputs: list[str]) -> Sequence[str]:
    """All the outputs, unless `build` cannot take them: a decoder gives its caches too."""
    signature = inspect.signature(block.build)
    if _takes(signature, chosen or outputs):
        return chosen or outputs
    if chosen or "logits" not in outputs or not _takes(signature, ["logits"]):
        raise Error(
            f"{type(block).__name__}.build takes {list(signature.parameters)}, but is given "
            f"{list(chosen or outputs)}. Choose its arguments with loss_input_names"
        )
    notice = (
        f"the loss takes 'logits' of the {len(outputs)} outputs. To choose, set loss_input_names"
    )
    warnings.warn(notice, stacklevel=7)
    return ["logits"]


def _takes(signature: inspect.Signature, names: Sequence[str]) -> bool:
    try:
        signature.bind(*names)
    except TypeError:
        return False
    return True


def _optimizer_model(
    model: onnx.ModelProto, block: object, options: _core.ArtifactOptions
) -> bytes:
    if not isinstance(block, ForwardBlock):
        raise TypeError(
            f"optimizer must be an OptimType or a block of onnxblock.optim, not {block!r}"
        )
    trainable, frozen = (
        [tensor for tensor in model.graph.initializer if tensor.name in names]
        for names in (set(options.requires_grad), set(options.frozen_params))
    )
    with empty_base(min(opset_of(model) or NEWEST_OPSET, NEWEST_OPSET)):
        block((trainable, frozen))
    return bytes(block.to_model_proto().SerializeToString())
