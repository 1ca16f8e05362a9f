import os
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from numpy.typing import NDArray

__version__: str

_Path: TypeAlias = str | os.PathLike[str]
_Ordered: TypeAlias = tuple[Any, ...]
_Named: TypeAlias = dict[str, Any]
DataSet: TypeAlias = _Path | tuple[_Ordered, _Named]

class Error(ValueError): ...

class SGD:
    def __init__(
        self,
        lr: float,
        momentum: float,
        dampening: float,
        weight_decay: float,
        nesterov: bool,
        maximize: bool,
        /,
    ) -> None: ...

class AdamW:
    def __init__(
        self,
        lr: float,
        betas: Sequence[float],
        eps: float,
        weight_decay: float,
        amsgrad: bool,
        maximize: bool,
        /,
    ) -> None: ...

class Loss:
    def __init__(
        self,
        name: str,
        class_axis: int | None,
        class_weights: Sequence[float],
        ignore_index: int,
        label_smoothing: float,
        pos_weight: Sequence[float],
        /,
    ) -> None: ...

class TrainerOptions:
    as_written: list[str]
    padding_idx: dict[str, int]
    detach: list[str]
    eval_layers: list[str]
    unbiased_variance: bool | None
    def __init__(
        self,
        loss: Loss,
        optimizer: AdamW | SGD,
        output: str,
        trainable: Sequence[str] | None,
        frozen: Sequence[str],
        seed: int,
        threads: int | None,
        /,
    ) -> None: ...

class Console:
    def __init__(self, write: Callable[[str], None] | None, is_terminal: bool, /) -> None: ...

class FitOptions:
    epochs: int
    batch_size: int
    shuffle: bool
    checkpoint: _Path
    console: Console

class Metrics:
    loss: float
    accuracy: float | None

class EpochRecord:
    epoch: int
    training: Metrics
    validation: Metrics | None
    seconds: float

class ProfiledKernel:
    op: str
    phase: str
    node: str
    shapes: str
    calls: int
    seconds: float
    flops: float
    bytes: float

class Profile:
    steps: int
    kernels: list[ProfiledKernel]
    def save_trace(self, path: _Path, /) -> None: ...

class Trainer:
    @staticmethod
    def from_path(path: _Path, options: TrainerOptions, /) -> Trainer: ...
    @staticmethod
    def from_bytes(model: bytes, options: TrainerOptions, /) -> Trainer: ...
    def train_step(self, ordered: _Ordered, named: _Named, /) -> float: ...
    def eval_step(self, ordered: _Ordered, named: _Named, /) -> float: ...
    def gradients(self, ordered: _Ordered, named: _Named, /) -> dict[str, NDArray[Any]]: ...
    def parameters(self) -> dict[str, NDArray[Any]]: ...
    def statistics(self) -> dict[str, NDArray[Any]]: ...
    def in_module_terms(self, named: _Named, /) -> dict[str, NDArray[Any]]: ...
    def step(self) -> int: ...
    def compilations(self) -> int: ...
    def warnings(self) -> list[str]: ...
    def fit(
        self, data: DataSet, validation: DataSet | None, options: FitOptions, /
    ) -> list[EpochRecord]: ...
    def evaluate(self, data: DataSet, batch_size: int, /) -> Metrics: ...
    def start_profile(self) -> None: ...
    def stop_profile(self, into: Profile, /) -> None: ...
    def save(self, path: _Path, /) -> None: ...
    def load(self, path: _Path, /) -> None: ...
    def export(self, path: _Path, /) -> None: ...

class ArtifactOptions:
    requires_grad: list[str]
    frozen_params: list[str]
    loss: int | None
    optimizer: int | None
    directory: _Path
    prefix: str
    additional_output_names: list[str]
    nominal_checkpoint: bool
    loss_input_names: list[str]
    stop_gradient: list[str]

def generate_artifacts(model: _Path | bytes, options: ArtifactOptions, /) -> list[str]: ...
def build_training_models(
    model: _Path | bytes, options: ArtifactOptions, /
) -> tuple[bytes, bytes]: ...
def build_gradient_graph(
    model: _Path | bytes, outputs: list[str], inputs: list[str], loss: str, stops: list[str], /
) -> bytes: ...
def prepare_forward_graph(model: _Path | bytes, /) -> bytes: ...

class Runner:
    def __init__(self, model: bytes, /) -> None: ...
    def run(self, inputs: list[Any], /) -> list[Any]: ...
    def gradients(self, inputs: list[Any], weights: list[Any], /) -> list[Any]: ...
