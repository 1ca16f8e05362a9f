"""A step of onnxtrain that cuts its batch to a new length, and then to that length again.

The first steps take the whole batch, so that later growth in memory is not that of a longer one.
"""

import itertools
import random
from collections.abc import Callable

import numpy as np

from files import Task
from system_onnxtrain import open_trainer

WHOLE_STEPS = 3


def shorter_lengths(batch: list[np.ndarray]) -> list[int]:
    whole = batch[0].shape[1]
    lengths = range(whole // 4, whole)
    return random.Random(0).sample(lengths, len(lengths))


def open_step(task: Task) -> Callable[[], float]:
    trainer = open_trainer(task)
    each_twice = (length for length in shorter_lengths(task.batch) for _ in range(2))
    lengths = itertools.chain([None] * WHOLE_STEPS, each_twice)

    def step() -> float:
        length = next(lengths)
        return trainer.train_step(*(a[:, :length] if a.ndim == 2 else a for a in task.batch))

    return step
