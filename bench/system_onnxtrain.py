"""onnxtrain's step, through the public API and with its defaults."""

from collections.abc import Callable

import onnxtrain
from files import Task


def open_trainer(task: Task) -> onnxtrain.Trainer:
    return onnxtrain.Trainer(task.model_path, threads=task.threads, **task.facts.trainer_options)


def open_step(task: Task) -> Callable[[], float]:
    trainer = open_trainer(task)
    step = trainer.eval_step if task.facts.evaluates else trainer.train_step
    return lambda: step(*task.batch)
