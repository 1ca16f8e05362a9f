"""Train any ONNX model."""

from onnxtrain import optim
from onnxtrain._core import Error, __version__
from onnxtrain._trainer import ExportWarning, Trainer

__all__ = ["Error", "ExportWarning", "Trainer", "__version__", "optim"]
