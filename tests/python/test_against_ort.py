"""One program under both imports, beside the real ONNX Runtime Training."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from models import BertClassifier, export, mlp

ORT_PYTHON = Path(__file__).parents[2] / ".env" / "ort" / "bin" / "python"
PACKAGES = {"ours": (sys.executable, "onnxtrain"), "ort": (ORT_PYTHON, "onnxruntime.training")}
BATCHES, ROWS, STEPS = 4, 8, 20
pytestmark = pytest.mark.skipif(not ORT_PYTHON.exists(), reason="./dev test installs ORT Training")


def run(side, *jobs):
    python, package = PACKAGES[side]
    command = [python, Path(__file__).with_name("ort_program.py"), package]
    jobs = json.dumps(jobs, default=str)
    output = subprocess.run(command, input=jobs, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(output.stdout.splitlines()[-1])


def cnn(activation=nn.ReLU):
    """Unequal tensors, which the exporter does not merge."""
    net = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), activation(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 8, 3, bias=False), nn.BatchNorm2d(8), activation()),
        *(nn.Flatten(), nn.Linear(72, 4)),
    )
    for norm in (net[1], net[5]):
        for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            nn.init.uniform_(tensor, 0.5, 1)
    return net


def model_and_inputs(name):
    if name == "mlp":
        return mlp(12, 32, 16, 4), [torch.randn(BATCHES, ROWS, 12)]
    if name == "transformer":
        sizes = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 64}
        model = BertClassifier(vocab_size=50, num_hidden_layers=2, num_labels=4, **sizes)
        ids = torch.randint(1, 50, (BATCHES, ROWS, 10))
        return model, [ids, (torch.arange(10) < torch.randint(5, 11, (BATCHES, ROWS, 1))).long()]
    # ORT trains BatchNorm either way, but cannot load the eval model of an export in training mode.
    net = cnn(nn.Mish if name == "mish" else nn.ReLU).eval()
    return net, [torch.randn(BATCHES, ROWS, 3, 12, 12)]


def prepare(name, folder):
    """Writes the model and its data, and gives what the two kinds of job need of them."""
    torch.manual_seed(0)
    model, inputs = model_and_inputs(name)
    axes = {f"input{i}": {0: "batch"} for i in range(len(inputs))}
    # ORT's gradient fails on the LayerNormalization of later opsets.
    path = export(model, [x[0] for x in inputs], folder / "model.onnx", axes, opset_version=15)
    np.savez(folder / "data.npz", *inputs, torch.randint(4, (BATCHES, ROWS)))
    stored = [tensor.name for tensor in onnx.load(path).graph.initializer]
    trained = [name for name in stored if name in dict(model.named_parameters())]
    frozen = [name for name in stored if name not in trained]
    return {"model": path, "trained": trained, "frozen": frozen}, {"data": folder / "data.npz"}


def assert_same_curve(losses, expected):
    for curve in (losses, expected):
        assert not isinstance(curve, str), curve
    np.testing.assert_allclose(losses, expected, rtol=2e-4)


@pytest.mark.parametrize("name", ["mlp", "cnn", "transformer"])
def test_curves_agree_and_files_cross_both_ways(name, tmp_path):
    generating, training = prepare(name, tmp_path)

    def job(side, start, end, **more):
        return {**training, "folder": tmp_path / side, "steps": [start, end], **more}

    curves = {}
    for side in PACKAGES:
        first_half = job(side, 0, STEPS // 2, save=tmp_path / f"{side}.ckpt")
        generated, curves[side], _ = run(
            side, {**generating, "folder": tmp_path / side}, job(side, 0, STEPS), first_half
        )
        assert generated is None
    assert_same_curve(curves["ours"], curves["ort"])
    assert curves["ort"][STEPS - BATCHES] < curves["ort"][0]

    for side, other in [("ours", "ort"), ("ort", "ours")]:
        second_half = job(side, STEPS // 2, STEPS, checkpoint=tmp_path / f"{other}.ckpt")
        on_their_set, from_their_checkpoint = run(side, job(other, 0, STEPS), second_half)
        assert_same_curve(on_their_set, curves["ort"])
        assert_same_curve(from_their_checkpoint, curves["ort"][STEPS // 2 :])


def test_ort_trains_our_artifacts_of_a_model_that_it_cannot_differentiate(tmp_path):
    generating, training = prepare("mish", tmp_path)
    job = {**training, "folder": tmp_path / "ours", "steps": [0, STEPS]}
    _, ours = run("ours", {**generating, "folder": tmp_path / "ours"}, job)
    refusal, theirs = run("ort", {**generating, "folder": tmp_path / "ort"}, job)
    assert "gradient builder has not been registered" in refusal
    assert ours[STEPS - BATCHES] < ours[0]
    assert_same_curve(theirs, ours)


def test_a_set_whose_eval_model_ort_cannot_load_trains_here(tmp_path):
    generating, training = prepare("cnn", tmp_path)
    job = {**training, "folder": tmp_path / "plain", "steps": [0, STEPS]}
    _, expected = run("ort", {**generating, "folder": job["folder"]}, job)

    model = onnx.load(generating["model"])
    for node in (node for node in model.graph.node if node.op_type == "BatchNormalization"):
        next(a for a in node.attribute if a.name == "training_mode").i = 1
        node.output.extend([f"{node.name}/mean", f"{node.name}/var"])
    onnx.save(model, generating["model"])
    job["folder"] = tmp_path / "training"
    assert "eval_model.onnx failed" in run("ort", {**generating, "folder": job["folder"]}, job)[1]
    assert_same_curve(run("ours", job)[0], expected)
