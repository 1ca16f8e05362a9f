"""Files that were exported for one batch size, given others."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import models
import onnxtrain
from architectures import ARCHITECTURES, batch_for, loss_of
from support import assert_gradients_match, normal, parse, under_first_names


def export_fixed(module, inputs, rows, path, names, exporter="legacy"):
    inputs = [array[:rows] for array in inputs]
    twin = copy.deepcopy(module).eval()
    return models.export(twin, inputs, path, {name: {} for name in names}, exporter)


NAMES = ["resnet18", "unet", "vit", "bert", "gpt2", "llama", "t5", "lstm", "keyword_spotter"]


@pytest.mark.parametrize(
    ("name", "rows", "exporter"),
    [(name, rows, "legacy") for name in NAMES for rows in (1, 2)]
    + [("vit", 1, "dynamo"), ("llama", 2, "dynamo")],
)
def test_gradients_match_at_other_batch_sizes(tmp_path, name, rows, exporter):
    torch.manual_seed(0)
    module = ARCHITECTURES[name].build()
    batch = [
        torch.cat(pair) for pair in zip(*[batch_for(name, module, 0) for _ in "ab"], strict=True)
    ]
    names = ARCHITECTURES[name].axes
    trainer = onnxtrain.Trainer(
        export_fixed(module, batch[:-1], rows, tmp_path / "m.onnx", names, exporter)
    )
    for size in (4, 5):
        part = [array[:size] for array in batch]
        gradients = under_first_names(trainer.in_module_terms(trainer.gradients(*part)), module)
        assert_gradients_match(gradients, module, loss_of, part)


@pytest.mark.parametrize("rows", [1, 4])
def test_batch_norm_sees_the_whole_batch_and_no_filling(tmp_path, rows):
    torch.manual_seed(0)
    module, x = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)), torch.randn(7, 4) + 5
    trainer = onnxtrain.Trainer(export_fixed(module, [x], rows, tmp_path / "m.onnx", ["x"]))
    labels = torch.arange(7) % 3
    assert trainer.train_step(x, labels) == pytest.approx(loss_of(module(x), labels).item(), 1e-5)
    for name, array in trainer.statistics().items():
        np.testing.assert_allclose(array, module.get_buffer(name), rtol=1e-5)


def layer_then(nodes, rows):
    graph = f"net (float[{rows}, 4] x) => (float[{rows}, 4] y) {{ a = MatMul(x, w) {nodes} }}"
    return parse(graph, w=normal(4, 4), first=np.array(0), rate=np.float32(0.5))


@pytest.mark.parametrize("rows", [1, 4])
def test_dropout_draws_the_masks_of_a_dynamic_batch(rows):
    batch = normal(10, 4), normal(10, 4, seed=1)
    fixed, dynamic = (
        onnxtrain.Trainer(layer_then("y = Dropout(a, rate)", size), "mse") for size in (rows, "n")
    )
    assert fixed.train_step(*batch) == pytest.approx(dynamic.train_step(*batch), rel=1e-6)


def test_fit_takes_a_short_last_batch():
    data = normal(23, 4), normal(23, 4, seed=1)
    losses = [
        onnxtrain.Trainer(layer_then("y = Tanh(a)", rows), "mse").fit(data, 2, 8, progress=False)
        for rows in (8, "n")
    ]
    assert losses[0][-1]["loss"] == pytest.approx(losses[1][-1]["loss"], rel=1e-6)


@pytest.mark.parametrize(
    "mixing",
    [
        "y = Softmax<axis = 0>(a)",
        "m = ReduceMean<axes = [0]>(a) y = Sub(a, m)",
        "y = CumSum(a, first)",
    ],
)
def test_rows_that_meet_need_the_exported_size(mixing):
    trainer = onnxtrain.Trainer(layer_then(mixing, 3), "mse")
    assert trainer.train_step(normal(3, 4), normal(3, 4)) > 0
    with pytest.raises(onnxtrain.Error, match="batches of 3 rows and cannot take 6, because"):
        trainer.train_step(normal(6, 4), normal(6, 4))


def test_shapes_that_depend_on_the_data_need_the_exported_size():
    nodes = "i = NonZero(a) f = Cast<to = 1>(i) s = ReduceSum(f) y = Mul(a, s)"
    trainer = onnxtrain.Trainer(layer_then(nodes, 1), "mse")
    assert trainer.train_step(normal(1, 4), normal(1, 4)) > 0
    with pytest.raises(onnxtrain.Error, match="exported for a batch size of 1 and cannot take 6"):
        trainer.train_step(normal(6, 4), normal(6, 4))


def test_the_batch_size_can_be_enforced():
    trainer = onnxtrain.Trainer(layer_then("y = Tanh(a)", 1), "mse", as_written="batch")
    with pytest.raises(onnxtrain.Error, match="Use that batch size"):
        trainer.train_step(normal(6, 4), normal(6, 4))
