import enum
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

class CheckpointFormat(enum.Enum):
    ort = 0
    onnxtrain = 1

class CheckpointState:
    @staticmethod
    def load(checkpoint: _Path | bytes, /) -> CheckpointState: ...
    def save(
        self, path: _Path, include_optimizer_state: bool, format: CheckpointFormat | None, /
    ) -> CheckpointFormat: ...
    def format(self) -> CheckpointFormat: ...
    def parameter_names(self) -> list[str]: ...
    def requires_grad(self, name: str, /) -> bool: ...
    def parameter(self, name: str, /) -> NDArray[Any]: ...
    def gradient(self, name: str, /) -> NDArray[Any] | None: ...
    def set_parameter(self, name: str, value: Any, /) -> None: ...
    def properties(self) -> dict[str, int | float | str]: ...
    def set_property(self, name: str, value: int | float | str, /) -> None: ...

def write_parameters(path: _Path, trainable: _Named, frozen: _Named, nominal: bool, /) -> None: ...

class Module:
    @staticmethod
    def open(
        training: _Path | bytes,
        state: CheckpointState,
        eval: _Path | bytes | None,
        threads: int | None,
        stop_gradient: Sequence[str],
        /,
    ) -> Module: ...
    def train_step(self, inputs: _Ordered, /) -> list[NDArray[Any]]: ...
    def eval_step(self, inputs: _Ordered, /) -> list[NDArray[Any]]: ...
    def lazy_reset_grad(self) -> None: ...
    def input_names(self, training: bool, /) -> list[str]: ...
    def output_names(self, training: bool, /) -> list[str]: ...
    def parameters_size(self, trainable_only: bool, /) -> int: ...
    def parameters_buffer(self, trainable_only: bool, /) -> NDArray[Any]: ...
    def set_parameters(self, buffer: Any, trainable_only: bool, /) -> None: ...
    def export(self, path: _Path, outputs: Sequence[str], /) -> None: ...

class ModuleOptimizer:
    @staticmethod
    def open(model: _Path | bytes, module: Module, /) -> ModuleOptimizer: ...
    def step(self) -> None: ...
    def learning_rate(self) -> float: ...
    def set_learning_rate(self, rate: float, /) -> None: ...

class LinearSchedule:
    def __init__(
        self, optimizer: ModuleOptimizer, warmup_steps: int, total_steps: int, rate: float, /
    ) -> None: ...
    def step(self) -> None: ...

def set_seed(seed: int, /) -> None: ...

class Runner:
    def __init__(self, model: bytes, /) -> None: ...
    def run(self, inputs: list[Any], /) -> list[Any]: ...
    def gradients(self, inputs: list[Any], weights: list[Any], /) -> list[Any]: ...
