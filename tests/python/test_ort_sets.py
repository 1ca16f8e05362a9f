"""Artifacts and test vectors that ONNX Runtime's own projects published."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxtrain
from onnxtrain import api
from onnxtrain.artifacts import OptimType, generate_artifacts
from support import normal, parse, run_in_onnxruntime

SHARED = Path(__file__).parents[3] / "shared" / "ort-artifacts"
MLP, VECTORS = SHARED / "ort-mlp", SHARED / "optimizer-vectors"
pytestmark = pytest.mark.skipif(not SHARED.exists(), reason="needs ../shared")


def mlp_batch():
    values = json.loads((MLP / "input-0.in").read_text().partition("\n")[2])
    return np.array(values, np.float32).reshape(2, 784), np.ones(2, np.int32)


def open_mlp(checkpoint="checkpoint.ckpt", read=lambda path: path):
    state = api.CheckpointState.load_checkpoint(read(MLP / checkpoint))
    module = api.Module(read(MLP / "training_model.onnx"), state, read(MLP / "eval_model.onnx"))
    return state, module, api.Optimizer(read(MLP / "adamw.onnx"), module)


def assert_known_losses(module, optimizer):
    assert module(*mlp_batch()) == pytest.approx(2.1786249, abs=1e-5)
    module.lazy_reset_grad()
    assert module(*mlp_batch()) == pytest.approx(2.1786249, abs=1e-5)
    optimizer.step()
    assert module(*mlp_batch()) == pytest.approx(0.36050943, abs=1e-5)


@pytest.mark.parametrize("read", [str, Path.read_bytes])
def test_the_mlp_gives_the_known_losses_and_exports(read, tmp_path):
    _, module, optimizer = open_mlp(read=read)
    assert module.input_names() == ["input-0", "labels"]
    assert module.output_names() == ["onnx::loss::21273"]
    assert_known_losses(module, optimizer)

    module.export_model_for_inferencing(tmp_path / "mlp.onnx", ["output-0"])
    logits = run_in_onnxruntime(tmp_path / "mlp.onnx", mlp_batch()[0])
    loss = np.mean(np.log(np.exp(logits).sum(1)) - logits[:, 1])
    assert loss == pytest.approx(0.36050943, abs=1e-5)


def test_a_nominal_state_trains_once_it_is_filled():
    _, module, optimizer = open_mlp("nominal_checkpoint")
    with pytest.raises(onnxtrain.Error, match=r"nominal.*flat buffer"):
        module(*mlp_batch())
    module.copy_buffer_to_parameters(open_mlp()[1].get_contiguous_parameters(), False)
    assert_known_losses(module, optimizer)


@pytest.mark.parametrize("warmup", [0, 30, 70, 200])
def test_the_schedule_follows_its_vector(warmup):
    _, module, optimizer = open_mlp()
    schedule = api.LinearLRScheduler(optimizer, warmup, 100, 1e-3)
    module(*mlp_batch())
    path = VECTORS / f"warmup_linear_scheduler_warmupstep-{warmup}.json"
    for _, [rate] in json.loads(path.read_text()):
        assert optimizer.get_learning_rate() == pytest.approx(rate, abs=1e-10)
        optimizer.step()
        schedule.step()


def write_linear_loss(weights, optimizer):
    """Artifacts whose gradients are their inputs."""
    inputs = ", ".join(f"float[{w.size}] g{i}" for i, w in enumerate(weights))
    terms = "\n".join(f"t{i} = MatMul(g{i}, w{i})" for i in range(len(weights)))
    total = ", ".join(f"t{i}" for i in range(len(weights)))
    named = {f"w{i}": w for i, w in enumerate(weights)}
    model = parse(f"g ({inputs}) => (float loss) {{ {terms} loss = Sum({total}) }}", **named)
    generate_artifacts(model, list(named), optimizer=optimizer)


@pytest.mark.parametrize(
    "name",
    [
        *(f"adamw_test_{n}_mode_{m}" for n in ("single_weight", "multiple_weights") for m in "01"),
        "sgd_test_single_weight",
        "sgd_test_multiple_weights",
    ],
)
def test_the_optimizer_follows_its_vectors(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    vectors = json.loads((VECTORS / f"{name}.json").read_text())
    weights, gradients = (
        [np.array(series, np.float32) for series in vectors[kind].values()]
        for kind in ("Parameters", "Gradients")
    )
    write_linear_loss([w[0] for w in weights], OptimType.SGD if "sgd" in name else OptimType.AdamW)
    model = onnx.load("optimizer_model.onnx")
    if name.endswith("mode_0"):
        del model.graph.node[-1].attribute[:]  # The schema's defaults are this mode's settings.
    state = api.CheckpointState.load_checkpoint("checkpoint")
    module = api.Module("training_model.onnx", state)
    optimizer = api.Optimizer(model, module)
    for step in range(10):
        module.lazy_reset_grad()
        module(*(series[step] for series in gradients))
        optimizer.step()
        for i, series in enumerate(weights):
            np.testing.assert_allclose(state.parameters[f"w{i}"].data, series[step + 1], atol=3e-7)


def train(module, optimizer, batch, steps):
    losses = []
    for _ in range(steps):
        losses.append(float(module(*batch)))
        optimizer.step()
        module.lazy_reset_grad()
    return losses


def test_the_go_set_trains_and_exports(tmp_path):
    folder = SHARED / "go-conv1d"
    state = api.CheckpointState.load_checkpoint(folder / "checkpoint")
    module = api.Module(folder / "training_model.onnx", state, folder / "eval_model.onnx")
    x = np.random.default_rng(0).random((10, 1, 4), np.float32)
    target = np.stack([x.sum(2), np.ptp(x, axis=2)], 2)
    untrained = np.abs(run_in_onnxruntime(folder / "training_network.onnx", x) - target).mean()

    optimizer = api.Optimizer(folder / "optimizer_model.onnx", module)
    losses = train(module, optimizer, (x, target), 1000)
    assert losses[0] == pytest.approx(untrained, rel=1e-5)
    assert losses[-1] < losses[0] / 5
    module.export_model_for_inferencing(tmp_path / "trained.onnx", ["output"])
    error = np.abs(run_in_onnxruntime(tmp_path / "trained.onnx", x) - target).mean()
    assert error == pytest.approx(module.eval()(x, target), rel=1e-4)


@pytest.mark.parametrize("checkpoint", ["ort-format/checkpoint", "old-checkpoints/checkpoint_v1"])
def test_the_set_in_ort_format_trains_and_exports(checkpoint, tmp_path):
    folder = SHARED / "ort-format"
    state = api.CheckpointState.load_checkpoint(SHARED / checkpoint)
    module = api.Module(folder / "training_model.ort", state, folder / "eval_model.ort")
    before = {name: parameter.data.copy() for name, parameter in state.parameters}
    x, labels = normal(8, 10), np.arange(8) % 5

    optimizer = api.Optimizer(folder / "optimizer_model.ort", module)
    losses = train(module, optimizer, (x, labels), 50)
    assert losses == sorted(losses, reverse=True)
    changed = [name for name, p in state.parameters if not np.array_equal(p.data, before[name])]
    assert changed == ["fc2.bias", "fc2.weight"]
    module.export_model_for_inferencing(tmp_path / "trained.onnx", ["output"])
    logits = run_in_onnxruntime(tmp_path / "trained.onnx", x)
    loss = np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(8), labels])
    assert loss == pytest.approx(module.eval()(x, labels), rel=1e-5)


def test_an_optimizer_model_of_the_first_release_steps():
    _, module, _ = open_mlp()
    old = api.Optimizer(SHARED / "old-checkpoints" / "mobilenetv2_optimizer.onnx", module)
    assert_known_losses(module, old)


@pytest.mark.parametrize("name", ["old-checkpoints", "old-checkpoints/paramtrain_tensors.pbseq"])
def test_the_folder_format_is_named(name):
    with pytest.raises(onnxtrain.Error, match="pbseq"):
        api.CheckpointState.load_checkpoint(SHARED / name)
