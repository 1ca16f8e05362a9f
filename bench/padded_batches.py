"""Steps of onnxtrain that take turns among KINDS, so that a noisy machine slows them all alike."""

import itertools
from collections.abc import Callable

import numpy as np

from files import Task
from system_onnxtrain import open_trainer

KINDS = ["full, not skipping", "full", "half", "new count"]


def padded(batch: list[np.ndarray], extra_tokens: int = 0) -> list[np.ndarray]:
    """Half is padding. A quarter of the rows are full, unless that is less than one."""
    ids, _, labels = batch
    rows, length = ids.shape
    full = rows // 4
    short = np.linspace(0.5, 1.5, rows - full) * (rows / 2 - full) * length / (rows - full)
    lengths = np.concatenate([short.round(), [length] * full])
    lengths[0] += extra_tokens
    mask = (np.arange(length) < lengths[:, None]).astype(ids.dtype)
    return [ids * mask, mask, np.where(mask, labels, -100) if labels.ndim == 2 else labels]


def open_step(task: Task) -> Callable[[], float]:
    skipping, plain = open_trainer(task), open_trainer(task, skip_padding=False)
    # Counts on both sides of half, and more of them than there are cached plans.
    others = itertools.cycle(
        [padded(task.batch, sign * n) for n in range(1, 13) for sign in (1, -1)]
    )
    half = padded(task.batch)
    steps = itertools.cycle(
        [
            lambda: plain.train_step(*task.batch),
            lambda: skipping.train_step(*task.batch),
            lambda: skipping.train_step(*half),
            lambda: skipping.train_step(*next(others)),
        ]
    )
    return lambda: next(steps)()
