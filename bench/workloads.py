"""The models and batches that the benchmark times."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parents[1] / "tests" / "python"))
import models

Batch = tuple[torch.Tensor, ...]


@dataclass(frozen=True)
class Workload:
    build: Callable[[float], torch.nn.Module]  # Takes a factor on the dropout rate.
    make_batch: Callable[[], Batch]
    axes: dict[str, dict[int, str]]

    def model_and_batch(self, dropout: bool) -> tuple[torch.nn.Module, Batch]:
        torch.manual_seed(0)
        return self.build(float(dropout)).train(), self.make_batch()

    def export(self, path: Path, dropout: bool) -> Batch:
        model, batch = self.model_and_batch(dropout)
        models.export(model, batch[:-1], path, self.axes)
        return batch


def features(*shape: int) -> Callable[[], Batch]:
    return lambda: (torch.randn(shape), torch.randint(0, 10, shape[:1]))


def tokens(rows: int, length: int) -> Callable[[], Batch]:
    mask = torch.ones(rows, length, dtype=torch.long)
    return lambda: (torch.randint(1, 30522, (rows, length)), mask, torch.randint(0, 2, (rows,)))


def minilm(dropout: float) -> torch.nn.Module:
    sizes = {"hidden_size": 384, "num_attention_heads": 12, "intermediate_size": 1536}
    return models.BertClassifier(0.1 * dropout, num_hidden_layers=6, **sizes)


ROWS = {"x": {0: "batch"}}
TEXT = {name: {0: "batch", 1: "length"} for name in ("input_ids", "attention_mask")}
WORKLOADS = {
    "tiny": Workload(lambda _: models.mlp(64, 128, 64, 10), features(16, 64), ROWS),
    "mlp": Workload(lambda _: models.mlp(784, 512, 256, 10), features(64, 784), ROWS),
    "resnet18": Workload(lambda _: models.ResNet18(), features(16, 3, 128, 128), ROWS),
    "minilm": Workload(minilm, tokens(8, 128), TEXT),
}
