"""What is kept on disk for a workload. Every worker imports this, so it needs only NumPy."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
CACHE = ROOT / "build" / "bench"


@dataclass(frozen=True)
class Facts:
    trainer_options: dict[str, Any]
    evaluates: bool
    dropout: float
    reference_losses: list[float]  # PyTorch's first steps, with dropout off.
    flops: int
    trainable: list[str]  # The PyTorch module's names.
    made_from: str  # A digest of the sources.


@dataclass(frozen=True)
class Files:
    workload: str

    @property
    def folder(self) -> Path:
        return CACHE / "workloads" / self.workload

    @property
    def batch_path(self) -> Path:
        return self.folder / "batch.npz"

    @property
    def weights_path(self) -> Path:
        return self.folder / "weights.npz"

    @property
    def facts_path(self) -> Path:
        return self.folder / "facts.json"

    def model_path(self, with_dropout: bool) -> Path:
        return self.folder / ("model-with-dropout.onnx" if with_dropout else "model.onnx")

    def batch(self) -> list[np.ndarray]:
        return list(np.load(self.batch_path).values())

    def facts(self) -> Facts:
        return Facts(**json.loads(self.facts_path.read_text()))


@dataclass(frozen=True)
class Task:
    """What a worker gives to a system's `open_step`."""

    files: Files
    facts: Facts
    batch: list[np.ndarray]
    threads: int
    with_dropout: bool
    precision: str

    @property
    def model_path(self) -> Path:
        return self.files.model_path(self.with_dropout)
