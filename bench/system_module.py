"""onnxtrain's Module and Optimizer, on ORT Training's artifacts."""

from collections.abc import Callable

import onnxtrain
from artifact_step import open_artifacts
from files import Task


def open_step(task: Task) -> Callable[[], float]:
    return open_artifacts(task, onnxtrain, onnxtrain.api)
