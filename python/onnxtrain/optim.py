"""Optimizer settings, with the arguments, defaults and results of torch.optim."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal


@dataclass(frozen=True)
class SGD:
    """Gradient descent, optionally with momentum."""

    lr: float = 1e-3
    momentum: float = 0.0
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False
    _: KW_ONLY
    maximize: bool = False
    moments: Literal["fp32", "bf16"] = "fp32"


@dataclass(frozen=True)
class AdamW:
    """Adam with weight decay that is separate from the gradient."""

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 1e-2
    amsgrad: bool = False
    _: KW_ONLY
    maximize: bool = False
    moments: Literal["fp32", "bf16"] = "fp32"
