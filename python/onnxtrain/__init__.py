"""Train any ONNX model."""

from onnxtrain import optim
from onnxtrain._core import Error, Profile, __version__
from onnxtrain._gradient_graph import GradientGraphBuilder, get_optimized_model
from onnxtrain._trainer import ExportWarning, Trainer

__all__ = [
    "Error",
    "ExportWarning",
    "GradientGraphBuilder",
    "Profile",
    "Trainer",
    "__version__",
    "get_optimized_model",
    "optim",
]
