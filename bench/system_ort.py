"""ORT Training's step, from the same ONNX file as ours."""

import sys
import types
from collections.abc import Callable
from pathlib import Path

import onnxruntime

from artifact_step import open_artifacts
from files import Task


def skip_training_package_init() -> None:
    """It imports torch and onnx, which a step does not use and whose memory would count."""
    package = types.ModuleType("onnxruntime.training")
    package.__path__ = [str(Path(onnxruntime.__file__).with_name("training"))]
    sys.modules[package.__name__] = package


def open_step(task: Task) -> Callable[[], float]:
    skip_training_package_init()
    from onnxruntime.training import api

    return open_artifacts(task, onnxruntime, api)
