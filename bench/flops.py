"""Counts the matrix arithmetic of a training step.

torch.utils.flop_counter misses the CPU's LSTM and attention kernels, and overcounts the gradient
of a grouped convolution. Here a product costs the same again for each factor that needs a gradient.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


def passes(*factors: Tensor) -> int:
    return 1 + sum(factor.requires_grad for factor in factors)


def layer(result: Tensor, x: Tensor, weight: Tensor, *_: Any) -> int:
    return result.numel() * weight[0].numel() * passes(x, weight)


def attention(result: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> int:
    """Masked scores count too."""
    weights_need_gradient = query.requires_grad or key.requires_grad
    both_products = passes(query, key) + passes(value) + weights_need_gradient
    return result.numel() * key.shape[-2] * both_products


def recurrence(_result: Any, x: Tensor, _state: Any, weights: list[Tensor], *_: Any) -> int:
    tokens = x.shape[:-1].numel()
    return sum(tokens * w.numel() * passes(x, w) for w in weights if w.ndim == 2)


MULTIPLY_ADDS: dict[Callable[..., Any], Callable[..., int]] = {
    nn.functional.linear: layer,
    torch.conv2d: layer,
    nn.functional.scaled_dot_product_attention: attention,
    torch.lstm: recurrence,
    torch.gru: recurrence,
}


class FlopCounter(TorchFunctionMode):
    """Watches a forward pass, and counts its backward pass with it."""

    flops = 0

    def __torch_function__(
        self,
        function: Callable[..., Any],
        _types: Any,
        arguments: Sequence[Any] = (),
        keywords: dict[str, Any] | None = None,
    ) -> Any:
        result = function(*arguments, **keywords or {})
        if count := MULTIPLY_ADDS.get(function):
            self.flops += 2 * count(result, *arguments)
        return result
