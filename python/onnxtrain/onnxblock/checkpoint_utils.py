"""Moves parameters between checkpoints and ONNX's protos."""

import onnx

from onnxtrain import _core
from onnxtrain._core import Error
from onnxtrain._trainer import FilePath
from onnxtrain.api import CheckpointState
from onnxtrain.onnxblock.onnxblock import Parameters


def save_checkpoint(
    parameters: Parameters, path_to_checkpoint: FilePath, nominal_checkpoint: bool = False
) -> None:
    """Writes what `TrainingBlock.parameters` gave. A nominal checkpoint has no values."""
    if not isinstance(parameters, tuple | list) or len(parameters) != 2:
        raise TypeError("parameters must be (trainable, frozen), as TrainingBlock.parameters gives")
    trainable, frozen = (
        {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in tensors}
        for tensors in parameters
    )
    _core.write_parameters(path_to_checkpoint, trainable, frozen, nominal_checkpoint)


def load_checkpoint_to_model(path_to_checkpoint: FilePath, model: onnx.ModelProto) -> None:
    """Gives the model's initializers the checkpoint's values, in place."""
    parameters = CheckpointState.load_checkpoint(path_to_checkpoint).parameters
    tensors = [tensor for tensor in model.graph.initializer if tensor.name in parameters]
    if not tensors:
        raise Error(
            f"no initializer of the model is in '{path_to_checkpoint}'. Pass the model that the "
            "artifacts were made from"
        )
    arrays = [parameters[tensor.name].data for tensor in tensors]
    for tensor, array in zip(tensors, arrays, strict=True):
        if array.shape != tuple(tensor.dims):
            raise Error(
                f"'{tensor.name}' is {list(array.shape)} in '{path_to_checkpoint}' but "
                f"{list(tensor.dims)} in the model. Pass the one that the artifacts were made from"
            )
    for tensor, array in zip(tensors, arrays, strict=True):
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        tensor.CopyFrom(onnx.numpy_helper.from_array(array.astype(dtype, copy=False), tensor.name))
