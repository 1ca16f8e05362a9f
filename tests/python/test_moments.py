"""Optimizer moments in bfloat16."""

import numpy as np
import pytest
import safetensors.torch
import torch

import onnxtrain
from onnxtrain import api, artifacts
from onnxtrain.optim import SGD, AdamW
from support import classifier, examples, normal, parse, state_of

pytestmark = pytest.mark.usefixtures("project")

SETTINGS = [
    ("AdamW", {"lr": 0.01}),
    ("AdamW", {"lr": 0.01, "betas": (0.5, 0.9), "amsgrad": True}),
    ("SGD", {"lr": 0.01, "momentum": 0.9, "nesterov": True}),
]
GIVEN_GRADIENT = (
    "net (float[n] g) => (float cost) { y = Mul(g, p) cost = ReduceSum<keepdims = 0>(y) }"
)
EMBEDDING = """net (int64[n] ids, float[n, 64] g) => (float cost) {
    rows = Gather(p, ids)  y = Mul(g, rows)  cost = ReduceSum<keepdims = 0>(y)
}"""


def pair(graph, start, name, settings, **options):
    optimizer = getattr(onnxtrain.optim, name)(**settings, moments="bf16")
    trainer = onnxtrain.Trainer(parse(graph, p=start), "cost", optimizer, **options)
    weights = torch.tensor(start, requires_grad=True)
    return trainer, weights, getattr(torch.optim, name)([weights], **settings)


def moments_in(path):
    tensors = safetensors.torch.load_file(path)
    return {name: tensor for name, tensor in tensors.items() if name.startswith("optimizer/")}


def assert_moved_alike(trainer, weights, start):
    """One rounding is within 2^-7, and those of many steps largely cancel."""
    expected = weights.detach().numpy()
    error = np.linalg.norm(trainer.parameters()["p"] - expected)
    assert 0 < error < 2**-7 * np.linalg.norm(expected - start)


@pytest.mark.parametrize(("name", "settings"), SETTINGS)
def test_follows_pytorchs_float32_moments_on_any_threads(name, settings):
    start = normal(40_003)
    trainer, weights, reference = pair(GIVEN_GRADIENT, start, name, settings, threads=3)
    alone, reseeded = (
        pair(GIVEN_GRADIENT, start, name, settings, threads=1, seed=s)[0] for s in (0, 1)
    )
    for step in range(20):
        gradient = normal(40_003, seed=step)
        for each in (trainer, alone, reseeded):
            each.train_step(gradient)
        weights.grad = torch.from_numpy(gradient)
        reference.step()
    assert_moved_alike(trainer, weights, start)
    assert state_of(trainer) == state_of(alone) != state_of(reseeded)


@pytest.mark.parametrize(("name", "settings"), SETTINGS)
def test_a_large_embedding(name, settings):
    start = np.zeros((33_000, 64), np.float32)
    trainer, weights, reference = pair(EMBEDDING, start, name, settings, precision="fp16")
    for step in range(4):
        ids, g = np.random.default_rng(step).integers(0, 50, 40), normal(40, 64, seed=step)
        trainer.train_step(ids, g)
        reference.zero_grad()
        (weights[ids] * torch.from_numpy(g)).sum().backward()
        reference.step()
    assert_moved_alike(trainer, weights, start)


def test_the_second_moment_does_not_stall():
    """At beta2 = 0.999 each change is below half a unit, which rounding to the nearest loses."""
    trainer = pair(GIVEN_GRADIENT, normal(4000), "AdamW", {})[0]
    rising = 1 - 0.999**1500
    for gradient, expected in [(1, rising), (0, rising * 0.999**1500)]:
        for _ in range(1500):
            trainer.train_step(np.full(4000, gradient, np.float32))
        trainer.save("run.ckpt")
        squares = moments_in("run.ckpt")["optimizer/exp_avg_sq/p"]
        assert squares.double().mean().item() == pytest.approx(expected, rel=0.005)


@pytest.mark.parametrize("make", [AdamW, lambda **more: SGD(0.1, 0.9, **more)])
def test_checkpoints_keep_16_bits_and_load_as_either(make):
    def trainer(moments):
        return onnxtrain.Trainer(classifier(), optimizer=make(moments=moments))

    data = examples(70)
    unbroken, resumed, wide, narrowed = map(trainer, ["bf16", "bf16", "fp32", "bf16"])
    unbroken.fit(data)
    unbroken.save("narrow.ckpt")
    wide.load("narrow.ckpt")
    wide.save("wide.ckpt")
    for name, moment in moments_in("narrow.ckpt").items():
        widened = moments_in("wide.ckpt")[name]
        assert (moment.dtype, widened.dtype) == (torch.bfloat16, torch.float32)
        assert torch.equal(moment.float(), widened)
    resumed.load("narrow.ckpt")
    narrowed.load("wide.ckpt")
    for each in (unbroken, resumed, narrowed):
        each.fit(data, epochs=2)
    assert state_of(resumed) == state_of(narrowed) == state_of(unbroken)


@pytest.mark.parametrize(("kind", "dtype"), [("float16", np.float16), ("double", np.float64)])
def test_kernels_and_scalars_of_other_types_resume(kind, dtype):
    graph = (
        f"net ({kind}[n, 2, 5, 5] x) => ({kind}[n, 4, 3, 4] y) {{ a = Conv(x, w) y = Mul(a, s) }}"
    )
    model = parse(graph, w=normal(4, 2, 3, 2).astype(dtype), s=dtype(0.5))
    options = {"trainable": ["w", "s"], "loss_scaler": onnxtrain.amp.LossScaler(8)}
    first, second = (
        onnxtrain.Trainer(model, "mse", AdamW(moments="bf16"), **options) for _ in range(2)
    )
    batch = normal(3, 2, 5, 5), normal(3, 4, 3, 4)
    gradients = first.gradients(*batch)
    first.train_step(*batch)
    first.save("run.ckpt")
    for name, gradient in gradients.items():
        mean = moments_in("run.ckpt")[f"optimizer/exp_avg/{name}"]
        np.testing.assert_allclose(mean.double(), 0.1 * gradient, rtol=2**-7)
    second.load("run.ckpt")
    for trainer in (first, second):
        trainer.train_step(*batch)
    assert state_of(second) == state_of(first)


def test_fp16_is_refused():
    with pytest.raises(onnxtrain.Error, match="moments cannot be fp16"):
        onnxtrain.Trainer(classifier(), optimizer=AdamW(moments="fp16"))


def test_a_modules_optimizer():
    start = normal(1001)
    model = parse(GIVEN_GRADIENT, p=start)
    artifacts.generate_artifacts(model, ["p"], optimizer=artifacts.OptimType.AdamW)

    def run(checkpoint, moments, steps):
        state = api.CheckpointState.load_checkpoint(checkpoint)
        module = api.Module("training_model.onnx", state)
        optimizer = api.Optimizer("optimizer_model.onnx", module, moments=moments)
        for step in steps:
            module.lazy_reset_grad()
            module(normal(1001, seed=step))
            optimizer.step()
        for file_format in ("ort", "onnxtrain"):
            api.CheckpointState.save_checkpoint(
                state, f"{steps.stop}.{file_format}", True, format=file_format
            )
        return state.parameters["p"].data - start

    wide, narrow = (run("checkpoint", moments, range(10)) for moments in ("fp32", "bf16"))
    assert 0 < np.linalg.norm(narrow - wide) < 2**-7 * np.linalg.norm(wide)
    run("checkpoint", "bf16", range(4))
    assert {moment.dtype for moment in moments_in("4.onnxtrain").values()} == {torch.bfloat16}
    for checkpoint in ("4.ort", "4.onnxtrain"):
        assert np.array_equal(run(checkpoint, "bf16", range(4, 10)), narrow)
