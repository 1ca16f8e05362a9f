"""The settings of low-rank adapters."""

from dataclasses import dataclass

from onnxtrain import _core
from onnxtrain._step_options import Patterns, pattern_list


@dataclass(frozen=True)
class LoRA:
    """Adapters as PEFT's: a layer's result gains `alpha / rank * B(A(dropout(x)))`.

    `targets` are names or glob patterns of linear layers. By default, all but the last.
    """

    rank: int = 8
    alpha: float = 16
    dropout: float = 0.0
    targets: Patterns = ()


def native_lora(lora: object) -> _core.LoRA | None:
    if lora is None:
        return None
    if not isinstance(lora, LoRA):
        raise TypeError(f"lora must be onnxtrain.LoRA(...), not {lora!r}")
    return _core.LoRA(lora.rank, lora.alpha, lora.dropout, pattern_list(lora.targets))
