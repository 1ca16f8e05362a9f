"""Train any ONNX model."""

from onnxtrain import api, optim
from onnxtrain._core import Error, Profile, __version__
from onnxtrain._gradient_graph import GradientGraphBuilder, get_optimized_model
from onnxtrain._ort_types import OrtValue, SessionOptions, set_seed
from onnxtrain._trainer import ExportWarning, Trainer

__all__ = [
    "Error",
    "ExportWarning",
    "GradientGraphBuilder",
    "OrtValue",
    "Profile",
    "SessionOptions",
    "Trainer",
    "__version__",
    "api",
    "get_optimized_model",
    "optim",
    "set_seed",
]
