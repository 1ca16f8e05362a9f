"""Train any ONNX model."""

from onnxtrain import optim
from onnxtrain._core import Error, Profile, __version__
from onnxtrain._trainer import ExportWarning, Trainer

__all__ = ["Error", "ExportWarning", "Profile", "Trainer", "__version__", "optim"]
