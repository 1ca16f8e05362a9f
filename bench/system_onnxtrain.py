"""onnxtrain's step, through the public API and with its defaults."""

from collections.abc import Callable
from typing import Any

import onnxtrain
from files import Task


def open_trainer(task: Task, **changes: Any) -> onnxtrain.Trainer:
    options = task.facts.trainer_options | {"precision": task.precision} | changes
    return onnxtrain.Trainer(task.model_path, threads=task.threads, **options)


def open_step(task: Task) -> Callable[[], float]:
    trainer = open_trainer(task)
    step = trainer.eval_step if task.facts.evaluates else trainer.train_step
    return lambda: step(*task.batch)
