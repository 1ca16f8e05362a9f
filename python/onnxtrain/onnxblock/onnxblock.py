"""The blocks that finish a model."""

import copy
import warnings
from typing import Any, TypeAlias

import onnx

from onnxtrain import _core
from onnxtrain._core import Error
from onnxtrain._protos import staged
from onnxtrain.onnxblock._graph_utils import as_names, register_graph_outputs
from onnxtrain.onnxblock.blocks import Block
from onnxtrain.onnxblock.model_accessor import current

# The trainable and the frozen.
Parameters: TypeAlias = tuple[list[onnx.TensorProto], list[onnx.TensorProto]]


class ForwardBlock(Block):
    """Calling it makes what `build` returns the outputs of the base."""

    _model: onnx.ModelProto | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outputs = super().__call__(*args, **kwargs)
        register_graph_outputs(self.base, as_names(outputs, self))
        self._model = copy.deepcopy(self.base)
        return outputs

    def to_model_proto(self) -> onnx.ModelProto:
        """Returns the model that the last call made."""
        if self._model is None:
            raise _not_called(self)
        return self._model


class TrainingBlock(Block):
    """Calling it makes the base a training model. The first name from `build` is the loss."""

    def __init__(self) -> None:
        super().__init__()
        self._trains: dict[str, bool] = {}
        self._stop_gradient: list[str] = []
        self._built: tuple[Parameters, tuple[onnx.ModelProto, onnx.ModelProto]] | None = None

    def requires_grad(self, argument_name: str, value: bool = True) -> None:
        """Makes an initializer trainable, or frozen. Any other stays a constant."""
        self._trains[argument_name] = bool(value)

    def stop_gradient(self, *names: str) -> None:
        """Lets no gradient flow through these values. `build` may call it too."""
        self._stop_gradient += names

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outputs = super().__call__(*args, **kwargs)
        register_graph_outputs(self.base, as_names(outputs, self))
        options = _core.ArtifactOptions()
        options.requires_grad = [name for name, trains in self._trains.items() if trains]
        options.frozen_params = [name for name, trains in self._trains.items() if not trains]
        options.stop_gradient = self._stop_gradient
        with staged(self.base, current().folder) as source:
            *models, trainable, frozen, notices = _core.build_training_models(source, options)
        for notice in notices:
            warnings.warn(notice, stacklevel=2)
        training, evaluation = map(onnx.load_from_string, models)
        parameters = _as_protos(trainable, training), _as_protos(frozen, training)
        self._built = parameters, (training, evaluation)
        self.base.CopyFrom(training)
        return outputs

    def parameters(self) -> Parameters:
        """Returns the trainable and the frozen initializers, for `save_checkpoint`."""
        if self._built is None:
            raise _not_called(self)
        return self._built[0]

    def to_model_proto(self) -> tuple[onnx.ModelProto, onnx.ModelProto]:
        """Returns the training model and the eval model."""
        if self._built is None:
            raise _not_called(self)
        return self._built[1]


def _as_protos(arrays: dict[str, Any], model: onnx.ModelProto) -> list[onnx.TensorProto]:
    """In the order of the model's inputs."""
    names = [port.name for port in model.graph.input if port.name in arrays]
    return [onnx.numpy_helper.from_array(arrays[name], name) for name in names]


def _not_called(block: Block) -> Error:
    return Error(f"{type(block).__name__} has built nothing yet. Call it inside onnxblock.base")
