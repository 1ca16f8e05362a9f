"""Whole models, as torch.onnx.export writes them."""

import copy

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

import models
import onnxtrain
from support import assert_gradients_match, run_in_onnxruntime


def mlp_batch(size):
    return torch.randn(5 + 14 * size, 37), torch.randint(0, 10, (5 + 14 * size,))


def image_batch(size):
    return torch.randn(6 + size, 3, 64 + 9 * size, 64 + 3 * size), torch.randint(0, 10, (6 + size,))


def text_batch(size):
    rows, length = 3 + size, 9 + 8 * size
    mask = torch.arange(length) < torch.randint(2, length + 1, (rows, 1))
    return torch.randint(1, 100, (rows, length)), mask.long(), torch.randint(0, 2, (rows,))


def bert():
    sizes = {"hidden_size": 48, "num_attention_heads": 4, "intermediate_size": 80}
    return models.BertClassifier(vocab_size=100, num_hidden_layers=2, **sizes)


TEXT_AXES = {0: "batch", 1: "length"}
ARCHITECTURES = {
    "mlp": (lambda: models.mlp(37, 70, 33, 10), mlp_batch, {"x": {0: "batch"}}),
    "resnet18": (models.ResNet18, image_batch, {"x": {0: "batch", 2: "height", 3: "width"}}),
    "bert": (bert, text_batch, {"input_ids": TEXT_AXES, "attention_mask": TEXT_AXES}),
}

# Each entry: the model, whether it is exported in training mode, the exporter and its options.
EXPORTS = {
    "mlp-legacy": ("mlp", True, "legacy", {}),
    "mlp-dynamo": ("mlp", False, "dynamo", {}),
    "resnet18-legacy": ("resnet18", True, "legacy", {}),
    "resnet18-legacy-eval": ("resnet18", False, "legacy", {}),
    "resnet18-dynamo": ("resnet18", False, "dynamo", {"optimize": False}),
    "bert-legacy": ("bert", True, "legacy", {}),
    "bert-legacy-folded": ("bert", False, "legacy", {"do_constant_folding": True}),
    "bert-legacy-opset14": ("bert", True, "legacy", {"opset_version": 14}),
    "bert-dynamo": ("bert", False, "dynamo", {}),
    "bert-dynamo-unoptimized": ("bert", True, "dynamo", {"optimize": False}),
}


@pytest.fixture(scope="module", params=EXPORTS)
def exported(request, tmp_path_factory):
    name, training, exporter, options = EXPORTS[request.param]
    build, make_batch, axes = ARCHITECTURES[name]
    torch.manual_seed(0)
    module = build().train(training)
    path = tmp_path_factory.mktemp(name) / "model.onnx"
    models.export(module, make_batch(0)[:-1], path, axes, exporter, **options)
    return module.train(), path, make_batch


def test_loss_and_gradients_at_two_shapes(exported):
    module, path, make_batch = exported
    trainer = onnxtrain.Trainer(path)
    torch.manual_seed(1)
    for size in (0, 1):
        batch = make_batch(size)
        gradients = trainer.in_module_terms(trainer.gradients(*batch))
        assert_gradients_match(gradients, module, cross_entropy, batch)
        expected = cross_entropy(copy.deepcopy(module).eval()(*batch[:-1]), batch[-1])
        assert trainer.eval_step(*batch) == pytest.approx(expected.item(), rel=1e-5)
    assert trainer.compilations == 2  # One for the gradients, and one for evaluation.


def torch_curve(module, batches, lr, dtype):
    module = copy.deepcopy(module).to(dtype)
    optimizer = torch.optim.AdamW(module.parameters(), lr=lr)
    losses = []
    for *inputs, labels in batches:
        optimizer.zero_grad()
        logits = module(*[x.to(dtype) if x.is_floating_point() else x for x in inputs])
        loss = cross_entropy(logits, labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return np.array(losses)


def test_twenty_steps_then_export(exported, tmp_path):
    module, path, make_batch = exported
    torch.manual_seed(2)
    batches = [make_batch(0), make_batch(1)] * 10
    lr = 1e-5 if isinstance(module, models.ResNet18) else 1e-3
    trainer = onnxtrain.Trainer(path, optimizer=onnxtrain.optim.AdamW(lr=lr))
    ours = np.array([trainer.train_step(*batch) for batch in batches])

    exact = torch_curve(module, batches, lr, torch.float64)
    own_error = np.linalg.norm(torch_curve(module, batches, lr, torch.float32) - exact)
    assert np.linalg.norm(ours - exact) < max(1e-4 * np.linalg.norm(exact), 2 * own_error)
    assert ours[-2] < 0.9 * ours[0]

    trainer.export(tmp_path / "trained.onnx")
    *inputs, labels = batches[1]
    logits = torch.from_numpy(run_in_onnxruntime(tmp_path / "trained.onnx", *inputs))
    expected = cross_entropy(logits, labels).item()
    assert trainer.eval_step(*inputs, labels) == pytest.approx(expected, rel=1e-4)


def two_blocks(tmp_path):
    torch.manual_seed(0)
    nn = torch.nn
    module = nn.Sequential(
        *(
            nn.Conv2d(3, 4, 3),
            nn.BatchNorm2d(4),
            nn.Conv2d(4, 5, 3),
            nn.BatchNorm2d(5, momentum=0.3),
        ),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten()),
    )
    batch = torch.randn(8, 3, 8, 8) + 5, torch.randint(0, 5, (8,))
    return module, models.export(module, batch[:1], tmp_path / "m.onnx", {"x": {0: "n"}}), batch


@pytest.mark.parametrize("first_block_frozen", [False, True])
def test_batch_norm_statistics_follow_pytorch(tmp_path, first_block_frozen):
    module, path, (x, labels) = two_blocks(tmp_path)
    frozen = ["0.*", "1.*"] if first_block_frozen else []
    trainer = onnxtrain.Trainer(path, optimizer=onnxtrain.optim.SGD(lr=0.01), frozen=frozen)
    module[:2].train(not first_block_frozen).requires_grad_(not first_block_frozen)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.01)
    for _ in range(10):
        trainer.train_step(x, labels)
        optimizer.zero_grad()
        cross_entropy(module(x), labels).backward()
        optimizer.step()
    assert len(trainer.statistics()) == 4
    for name, array in (trainer.statistics() | trainer.parameters()).items():
        np.testing.assert_allclose(array, module.state_dict()[name], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("exporter", ["legacy", "dynamo"])
def test_folded_batch_norm_is_reported(tmp_path, exporter):
    module, path, batch = two_blocks(tmp_path)
    options = {"do_constant_folding": True, "training": torch.onnx.TrainingMode.EVAL}
    options = options if exporter == "legacy" else {}
    models.export(module.eval(), batch[:1], path, {"x": {0: "n"}}, exporter, **options)
    with pytest.warns(onnxtrain.ExportWarning, match="BatchNorm.*torch.onnx.export"):
        trainer = onnxtrain.Trainer(path)
    assert len(trainer.gradients(*batch)) == 4
