import numpy as np
import pytest
import torch

import onnxtrain
from support import normal, parse

SPELLINGS = {
    "the op": "y = Gelu(a)",
    "contrib": "y = com.microsoft.Gelu(a)",
    "with erf": "b = Div(a, root) c = Erf(b) d = Add(c, one) e = Mul(a, d) y = Mul(e, half)",
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(("tanh_gelu", "approximate"), [(True, "tanh"), (False, "none")])
def test_loss_and_gradient_are_pytorchs(spelling, tanh_gelu, approximate):
    graph = f"""net (float[n, 300] x) => (float[n, 300] y)
    <float root = {{1.4142135}}, float one = {{1}}, float half = {{0.5}}> {{
        a = Add(x, p) {SPELLINGS[spelling]}
    }}"""
    start, x = normal(300) * 3, normal(1, 300)
    x[0, :2] = -1e4, -30
    target = np.maximum(x + start, 0) + 0.1
    model = parse(graph, 20, p=start)
    trainer = onnxtrain.Trainer(model, "mse", trainable="p", tanh_gelu=tanh_gelu)
    p = torch.tensor(start, dtype=torch.float64, requires_grad=True)
    y = torch.nn.functional.gelu(torch.from_numpy(x) + p, approximate=approximate)
    loss = torch.nn.functional.mse_loss(y, torch.from_numpy(target).double())
    loss.backward()
    # The two kinds of GELU differ by more than ten times these bounds.
    assert trainer.eval_step(x, target) == pytest.approx(loss.item(), rel=1e-5)
    np.testing.assert_allclose(trainer.gradients(x, target)["p"], p.grad, rtol=0, atol=3e-8)
