"""JAX's step: one jit for the loss, the gradients and AdamW, with its buffers donated.

XLA flushes denormals itself, and takes its number of threads from the affinity mask.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from files import Task
from jax_models import MODELS, Scope

Arrays = dict[str, Array]
RATE, BETA1, BETA2, EPSILON, WEIGHT_DECAY = 1e-3, 0.9, 0.999, 1e-8, 1e-2


class State(NamedTuple):
    weights: Arrays
    means: Arrays
    squares: Arrays
    statistics: Arrays
    count: Array


def in_jax_layout(name: str, weight: np.ndarray) -> np.ndarray:
    if weight.ndim == 4:
        return weight.transpose(2, 3, 1, 0)
    return weight if "embed" in name else weight.T


def load_state(task: Task) -> tuple[State, Arrays]:
    """What a step changes, and the frozen weights."""
    trainable = task.facts.trainable
    weights, statistics, frozen = {}, {}, {}
    stored = np.load(task.files.weights_path)
    for name in stored:
        if not name.endswith(("num_batches_tracked", "lm_head.weight")):  # Unused, and tied.
            group = weights if name in trainable else statistics if "running" in name else frozen
            group[name] = jax.device_put(np.ascontiguousarray(in_jax_layout(name, stored[name])))
    means, squares = (jax.tree.map(jnp.zeros_like, weights) for _ in range(2))
    return State(weights, means, squares, statistics, jnp.int32(0)), frozen


def cross_entropy(logits: Array, labels: Array) -> Array:
    chosen = jnp.take_along_axis(logits, labels[..., None], -1)[..., 0]
    return (jax.nn.logsumexp(logits, -1) - chosen).mean()


def adamw(state: State, gradients: Arrays) -> State:
    count = state.count + 1
    means = jax.tree.map(lambda m, g: BETA1 * m + (1 - BETA1) * g, state.means, gradients)
    squares = jax.tree.map(lambda v, g: BETA2 * v + (1 - BETA2) * g * g, state.squares, gradients)
    size, scale = RATE / (1 - BETA1**count), (1 - BETA2**count) ** -0.5

    def updated(weight: Array, mean: Array, square: Array) -> Array:
        change = size * mean / (jnp.sqrt(square) * scale + EPSILON)
        return weight * (1 - RATE * WEIGHT_DECAY) - change

    weights = jax.tree.map(updated, state.weights, means, squares)
    return State(weights, means, squares, state.statistics, count)


def train_step(
    model: Callable[..., Array], dropout: float, state: State, frozen: Arrays, batch: list[Array]
) -> tuple[State, Array]:
    def loss_of(weights: Arrays) -> tuple[Array, Arrays]:
        key = jax.random.key(state.count, impl="rbg")  # Faster than the default generator.
        scope = Scope(weights | state.statistics | frozen, key, dropout)
        return cross_entropy(model(scope, *batch[:-1]), batch[-1]), scope.new_statistics

    (loss, statistics), gradients = jax.value_and_grad(loss_of, has_aux=True)(state.weights)
    return adamw(state._replace(statistics=statistics), gradients), loss


def open_step(task: Task) -> Callable[[], float]:
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # Saves a hand-over in each step.
    state, frozen = load_state(task)
    batch = [jnp.array(a.transpose(0, 2, 3, 1) if a.ndim == 4 else a) for a in task.batch]
    dropout = task.facts.dropout * task.with_dropout
    compiled = jax.jit(partial(train_step, MODELS[task.files.workload], dropout), donate_argnums=0)

    def step() -> float:
        nonlocal state
        state, loss = compiled(state, frozen, batch)
        return float(loss)

    return step
