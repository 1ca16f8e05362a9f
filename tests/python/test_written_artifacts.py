"""The sets of artifacts that the engine writes, and the real ONNX Runtime Training on them."""

import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional

import onnxtrain
from gradient_models import MODELS, exported
from onnxtrain import _core, api
from support import assert_gradients_match, classifier, normal, parse, run_in_onnxruntime

ORT_PYTHON = Path(__file__).parents[2] / ".env" / "ort" / "bin" / "python"
MSE, CROSS_ENTROPY, BCE, L1 = 1, 2, 3, 4
ADAMW, SGD = 1, 2
needs_ort = pytest.mark.skipif(not ORT_PYTHON.exists(), reason="needs environments/ort.yml")


def options_with(**settings):
    options = _core.ArtifactOptions()
    for name, value in settings.items():
        setattr(options, name, value)
    return options


def generate(model, folder, **settings):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return _core.generate_artifacts(source, options_with(directory=folder, **settings))


def build(model, **settings):
    serialized = _core.build_training_models(model.SerializeToString(), options_with(**settings))
    return [onnx.load_from_string(contents) for contents in serialized[:2]]


def names(ports):
    return [port.name for port in ports]


def train_in_ort(folder, batches, rate):
    np.savez(folder / "batches.npz", *(array for batch in batches for array in batch))
    script = Path(__file__).with_name("train_in_ort.py")
    subprocess.run([ORT_PYTHON, "-E", script, folder, str(rate)], check=True)
    return dict(np.load(folder / "results.npz"))


@needs_ort
@pytest.mark.parametrize("name", MODELS)
def test_ort_trains_them_as_pytorch_does(name, tmp_path):
    module, path, make_batch = exported(name, tmp_path, opset_version=17)
    trainable = [name for name, _ in module.named_parameters()]
    assert (
        generate(path, tmp_path, requires_grad=trainable, loss=CROSS_ENTROPY, optimizer=SGD) == []
    )
    batches = [make_batch(2 + step, 4 + step) for step in range(5)]
    results = train_in_ort(tmp_path, batches, 0.1)

    optimizer, losses = torch.optim.SGD(module.parameters(), 0.1), []
    for x, labels in batches:
        optimizer.zero_grad()
        loss = functional.cross_entropy(module(x), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    np.testing.assert_allclose(results["losses"][:-1], losses, rtol=1e-4)
    for key, expected in module.state_dict().items():
        if key.endswith("running_var"):  # ONNX's is biased, and PyTorch's is not.
            assert np.all(
                (results[key] < expected.numpy()) & (results[key] > 0.9 * expected.numpy())
            )
            expected.copy_(torch.from_numpy(results[key]))
        elif expected.is_floating_point():
            np.testing.assert_allclose(results[key], expected, rtol=1e-4, atol=1e-5, err_msg=key)
    evaluated = functional.cross_entropy(module.eval()(x), labels).item()
    assert results["losses"][-1] == pytest.approx(evaluated, rel=1e-4)


@pytest.mark.parametrize("name", ["cnn", "transformer"])
def test_our_module_reads_them(name, tmp_path):
    module, path, make_batch = exported(name, tmp_path)
    trainable = [name for name, _ in module.named_parameters()]
    generate(path, tmp_path, requires_grad=trainable, loss=CROSS_ENTROPY)
    state = api.CheckpointState.load_checkpoint(tmp_path / "checkpoint")
    batch = make_batch(3, 7)
    api.Module(tmp_path / "training_model.onnx", state)(*(array.numpy() for array in batch))
    gradients = {name: state.parameters[name].grad for name in trainable}
    assert_gradients_match(gradients, module, functional.cross_entropy, batch)


@needs_ort
def test_the_command_writes_a_set_that_ort_trains_through_dropout(project):
    command = "onnxtrain artifacts model.onnx -o set --loss cross_entropy --optimizer adamw"
    subprocess.run(
        [*command.split(), "--requires-grad", "w1,w2", "--requires-grad", "b2"], check=True
    )
    batch = tuple(np.load("train.npz").values())
    losses = train_in_ort(project / "set", [batch] * 60, 0.05)["losses"]
    assert losses[-1] < losses[0] / 5


def test_the_command_refuses_the_ort_format(project):
    command = "onnxtrain artifacts model.onnx --requires-grad w1 --ort-format"
    result = subprocess.run(command.split(), capture_output=True, text=True)
    assert result.returncode == 1
    assert "python -m onnxruntime.tools.convert_onnx_models_to_ort" in result.stderr
    assert not (project / "checkpoint").exists()


def test_the_layout(tmp_path):
    warnings = generate(
        classifier(),
        tmp_path,
        requires_grad=["w2", "var", "w1"],
        frozen_params=["b1", "dropped"],
        loss=CROSS_ENTROPY,
        optimizer=ADAMW,
        prefix="a_",
        additional_output_names=["logits", "c"],
        nominal_checkpoint=True,
        stop_gradient=["b2", "shift"],
    )
    assert len(warnings) == 1
    assert "'var' are frozen" in warnings[0]
    files = "checkpoint eval_model.onnx nominal_checkpoint optimizer_model.onnx training_model.onnx"
    assert sorted(p.name for p in tmp_path.iterdir()) == [f"a_{name}" for name in files.split()]
    training, evaluation = (
        onnx.load(tmp_path / f"a_{kind}_model.onnx") for kind in ("training", "eval")
    )
    inputs = ["x", "labels", "w1", "b1", "mean", "var", "w2"]
    buffers = ["w1_grad.accumulation.buffer", "w2_grad.accumulation.buffer"]
    assert names(training.graph.input) == [*inputs, *buffers, "lazy_reset_grad"]
    assert names(training.graph.output)[1:] == [
        "logits",
        "c",
        "w1_grad.accumulation.out",
        "w2_grad.accumulation.out",
    ]
    assert names(evaluation.graph.input) == inputs
    assert names(evaluation.graph.output) == names(training.graph.output)[:3]
    assert {node.op_type for node in training.graph.node if node.domain} == {"InPlaceAccumulatorV2"}
    assert training.metadata_props[0].value == "b2\nshift"
    for model in (training, evaluation):
        onnx.checker.check_model(model, full_check=True)


@pytest.mark.parametrize(
    ("loss", "function"),
    [
        (MSE, functional.mse_loss),
        (L1, functional.l1_loss),
        (BCE, functional.binary_cross_entropy_with_logits),
        (CROSS_ENTROPY, lambda y, labels: functional.cross_entropy(y.transpose(1, 2), labels)),
    ],
)
def test_the_losses(loss, function):
    x, w = normal(2, 5, 4) * 50, normal(4, 3)
    model = parse("net (float[n, m, 4] x) => (float[a, b, c] y) { y = MatMul(x, w) }", w=w)
    target = normal(2, 5, 3).argmax(2) if loss == CROSS_ENTROPY else abs(normal(2, 5, 3)) % 1
    evaluation = build(model, requires_grad=["w"], loss=loss)[1]
    expected = function(torch.tensor(x @ w), torch.tensor(target)).item()
    assert run_in_onnxruntime(evaluation, x, target, w) == pytest.approx(expected, rel=1e-5)


def two_outputs(first, opset=17):
    graph = f"""net (float[n, 4] x) => (float[n, 4] cache, float[n, 3] {first}) {{
        cache = Relu(x)
        {first} = MatMul(cache, w)
    }}"""
    return parse(graph, opset, w=normal(4, 3))


def test_choosing_among_several_outputs(tmp_path):
    settings = {"requires_grad": ["w"], "loss": CROSS_ENTROPY}
    assert "takes 'logits'" in generate(two_outputs("logits"), tmp_path, **settings)[0]
    with pytest.raises(onnxtrain.Error, match=r"'cache', 'y'.*loss_input_names"):
        build(two_outputs("y"), **settings)
    evaluation = build(two_outputs("y"), loss_input_names=["y", "classes"], **settings)[1]
    assert names(evaluation.graph.input) == ["x", "classes", "w"]


def test_new_versions_are_lowered_to_what_ort_loads():
    model = two_outputs("logits", opset=23)
    model.ir_version = 11
    for built in build(model, requires_grad=["w"], loss=MSE):
        assert (built.ir_version, built.opset_import[0].version) == (10, 21)


def test_statistics_that_the_exporter_merged_are_parted():
    model = parse(
        """net (float[n, 2] x) => (float[n, 2] y) {
            var = Identity(scale)
            y = BatchNormalization(x, scale, shift, shift, var)
        }""",
        scale=np.ones(2, np.float32),
        shift=np.zeros(2, np.float32),
    )
    training = build(model, requires_grad=["scale", "shift"], loss=MSE)[0]
    norm = training.graph.node[0]
    assert onnx.helper.get_node_attr_value(norm, "training_mode") == 1
    assert len(set(norm.input) & set(names(training.graph.input))) == 5


def test_external_data(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(classifier(), path, save_as_external_data=True, size_threshold=0)
    generate(path, tmp_path / "set", requires_grad=["w2"], loss=MSE)
    constants = {t.name: t for t in onnx.load(tmp_path / "set/eval_model.onnx").graph.initializer}
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(constants["w1"]), normal(4, 8))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"frozen_params": ["w1"]}, "both have 'w1'"),
        ({"requires_grad": ["absent"]}, "requires_grad has 'absent'"),
        ({"additional_output_names": ["absent"]}, "additional_output_names names 'absent'"),
        ({"loss_input_names": ["absent"]}, "loss_input_names names 'absent'"),
        ({"loss": 9}, "not a LossType"),
        ({"optimizer": 9}, "not an OptimType"),
        ({"prefix": "blocked_"}, "blocked_eval_model.onnx.*a folder"),
    ],
)
def test_a_failure_writes_nothing(settings, message, tmp_path):
    (tmp_path / "blocked_eval_model.onnx").mkdir()
    with pytest.raises(onnxtrain.Error, match=message):
        generate(classifier(), tmp_path, **{"requires_grad": ["w1"], "loss": MSE, **settings})
    assert [path.name for path in tmp_path.iterdir()] == ["blocked_eval_model.onnx"]
