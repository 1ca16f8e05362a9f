"""ONNX's Attention, on the kernel that never stores its scores."""

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from onnxtrain import backend
from support import normal, one_node


def causal_and_padded():
    """Left padding hides every key from the first queries, and right padding the last keys."""
    keys = np.arange(150)
    real = np.stack([keys >= 70, keys < 90])
    return real[:, None, None] & np.tri(150, dtype=bool)


MASKS = {"causal-and-padded": causal_and_padded(), "learned": normal(4, 150, 150)}


@pytest.mark.parametrize("name", MASKS)
def test_values_and_gradients_match_pytorch(name):
    inputs = [normal(2, 4, 150, 24), normal(2, 2, 150, 24), normal(2, 2, 150, 19), MASKS[name]]
    weights = normal(2, 4, 150, 19)
    model, given = one_node("Attention", inputs, opset=23)
    prepared = backend.prepare(model)
    ours = [*prepared.run(given), *prepared.gradients(given, [weights])]

    tensors = [
        torch.tensor(x) if x.dtype == bool else torch.tensor(x).double().requires_grad_()
        for x in inputs
    ]
    y = scaled_dot_product_attention(*tensors, enable_gqa=True)
    y.backward(torch.tensor(weights).double())
    for result, expected in zip(ours, [y.detach(), *(x.grad for x in tensors)], strict=True):
        if expected is not None:
            np.testing.assert_allclose(result, expected, rtol=1e-4, atol=2e-5, equal_nan=False)
    if name == "causal-and-padded":
        assert not ours[0][0, :, :70].any()
        assert not ours[1][0, :, :70].any()
