"""memory_limit, recompute and the memory report: less memory, and the same gradients."""

import copy
import functools
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
import transformers

import models
import onnxtrain
from architectures import ARCHITECTURES, MASKED_TEXT, Logits, batch_for, loss_of
from onnxtrain import api
from onnxtrain.artifacts import LossType, OptimType, generate_artifacts
from support import assert_gradients_match, normal, parse, state_of, under_first_names

WORDS = 300


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @functools.cache
    def export(name):
        torch.manual_seed(0)
        module, path = ARCHITECTURES[name].build(), tmp_path_factory.mktemp(name) / "model.onnx"
        inputs, axes = ARCHITECTURES[name].inputs(0), ARCHITECTURES[name].axes
        return module, models.export(copy.deepcopy(module), inputs, path, axes)

    return export


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    """Predicts a word for each token, with dropout everywhere."""
    config = transformers.BertConfig(
        vocab_size=WORDS,
        hidden_size=16,
        intermediate_size=64,
        num_hidden_layers=4,
        num_attention_heads=2,
        max_position_embeddings=128,
    )
    torch.manual_seed(0)
    module = Logits(transformers.BertForMaskedLM(config), "input_ids", "attention_mask").train()
    inputs = [torch.from_numpy(array) for array in text(2, 9)[:2]]
    return models.export(module, inputs, tmp_path_factory.mktemp("bert") / "m.onnx", MASKED_TEXT)


def text(rows, length, padded=True):
    """The first row has no label at all, and the others ever more."""
    rng = np.random.default_rng(length)
    ids, labels = rng.integers(1, WORDS, (2, rows, length))
    mask = np.arange(length) < rng.integers(
        length // 2 if padded else length, length + 1, (rows, 1)
    )
    kept = mask & (rng.random((rows, length)) < np.arange(rows)[:, None] / max(rows - 1, 1))
    return ids, mask.astype(np.int64), np.where(kept, labels, -100)


def assert_same(ours, expected):
    whole = np.sqrt(sum(np.sum(gradient**2) for gradient in expected.values()))
    assert ours.keys() == expected.keys()
    for name, gradient in expected.items():
        error = np.linalg.norm(ours[name] - gradient)
        assert error <= max(1e-5 * np.linalg.norm(gradient), 1e-7 * whole), name


def flat(gradients):
    return np.concatenate([gradient.ravel() for gradient in gradients.values()])


def least_limit(call):
    """In bytes, from the refusal."""
    with pytest.raises(onnxtrain.Error, match="memory_limit is") as refusal:
        call()
    return round(float(re.search(r"fits in is ([\d.]+) MB", str(refusal.value))[1]) * 1e6)


def layers(count, width, middle="", classes=3, **extra):
    """`middle` turns `m` into `h`."""
    lines = [f"a{i} = MatMul(h{i}, w{i})  h{i + 1} = Tanh(a{i})" for i in range(count)]
    return parse(
        f"""g (float[n, {width}] h0) => (float[n, {classes}] y) {{
            {"  ".join(lines)}  m = Identity(h{count})  {middle or "h = Identity(m)"}
            y = MatMul(h, head)
        }}""",
        head=normal(width, classes) / width**0.5,
        **{f"w{i}": normal(width, width, seed=i) / width**0.5 for i in range(count)},
        **extra,
    )


def rows_of(count, width, classes=3):
    return normal(count, width), np.arange(count) % classes


@pytest.mark.parametrize(
    ("name", "splits"),
    [
        ("llama", True),
        ("lstm", True),
        ("convnext", True),
        ("mobilenet_v2", False),
        ("resnet18", False),
    ],
)
def test_the_least_limit_gives_the_gradients_of_pytorch(exported, name, splits):
    module, path = exported(name)
    batch = [torch.cat([array] * 2) for array in batch_for(name, module, 1)]
    report = onnxtrain.Trainer(path).memory(*batch)
    assert report.least.activations < report.plain.activations
    assert ("batch in" in report.least.name) == splits
    limit = least_limit(lambda: onnxtrain.Trainer(path, memory_limit=1).gradients(*batch))
    trainer = onnxtrain.Trainer(path, memory_limit=limit)
    gradients = under_first_names(trainer.in_module_terms(trainer.gradients(*batch)), module)
    assert_gradients_match(gradients, module, loss_of, batch)


@pytest.mark.parametrize("share", [0.6, 0.1, 0])
def test_a_limit_changes_no_loss_gradient_or_dropout_mask(bert, share):
    batch, plain = text(3, 40), onnxtrain.Trainer(bert)
    report = plain.memory(*batch)
    least = max(
        report.total(report.least),
        least_limit(lambda: onnxtrain.Trainer(bert, memory_limit=1).gradients(*batch)),
    )
    limit = int(least + share * (report.total(report.plain) - least))
    limited = onnxtrain.Trainer(bert, memory_limit=limit)
    assert report.total(limited.memory(*batch).planned) <= limit < report.total(report.plain)
    assert_same(limited.gradients(*batch), plain.gradients(*batch))
    for _ in range(2):
        assert limited.train_step(*batch) == pytest.approx(plain.train_step(*batch), rel=1e-5)
    assert limited.eval_step(*batch) == pytest.approx(plain.eval_step(*batch), rel=1e-5)


@pytest.mark.parametrize(
    "choices", [["gelu"], ["attention", "dropout"], ["layers:2"], ["layers:4", "gelu"]]
)
def test_choices_by_hand_save_memory_and_keep_the_gradients(bert, choices):
    batch, chosen = text(4, 64), onnxtrain.Trainer(bert, recompute=choices)
    report = chosen.memory(*batch)
    assert report.planned.activations < report.plain.activations
    assert report.planned.extra_time > 0
    assert_same(chosen.gradients(*batch), onnxtrain.Trainer(bert).gradients(*batch))


def test_choices_that_cannot_apply_are_refused(bert):
    with pytest.raises(onnxtrain.Error, match="recompute has 'layers:0', but takes"):
        onnxtrain.Trainer(bert, recompute="layers:0")
    with pytest.raises(onnxtrain.Error, match="the model has 4 layers"):
        onnxtrain.Trainer(bert, recompute="layers:5").train_step(*text(2, 8))
    with pytest.raises(onnxtrain.Error, match="'attention', but none was found"):
        onnxtrain.Trainer(layers(2, 4), recompute="attention").train_step(*rows_of(2, 4))


@pytest.mark.parametrize(
    "middle",
    [
        "h = Softmax<axis = 0>(m)",
        "c = ReduceMean<axes = [0]>(m)  h = Sub(m, c)",
        "t = Transpose(m)  s = MatMul(t, m)  h = MatMul(m, s)",
        "z = Constant<value_int = 0>()  h = CumSum(m, z)",
    ],
)
def test_rows_that_depend_on_each_other_are_not_split(middle):
    model, batch = layers(6, 8, middle), rows_of(96, 8)
    plain = onnxtrain.Trainer(model)
    assert not any("batch" in choice.name for choice in plain.memory(*batch).choices)
    limit = least_limit(lambda: onnxtrain.Trainer(model, memory_limit=1).gradients(*batch))
    limited = onnxtrain.Trainer(model, memory_limit=limit)
    assert_same(limited.gradients(*batch), plain.gradients(*batch))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_limit_works_in_16_bits(bert, precision):
    batch, plain = text(3, 40), onnxtrain.Trainer(bert, precision=precision)
    report = plain.memory(*batch)
    limit = report.total(report.least) + report.least.activations // 4
    limited = onnxtrain.Trainer(bert, precision=precision, memory_limit=limit)
    ours, theirs = (flat(trainer.gradients(*batch)) for trainer in (limited, plain))
    exact = flat(onnxtrain.Trainer(bert).gradients(*batch))
    assert limit < report.total(report.plain)
    assert np.linalg.norm(ours - exact) < 2 * np.linalg.norm(theirs - exact)


def test_the_head_of_a_single_sequence_is_split():
    model = parse(
        """g (float[n, t, 8] x) => (float[n, t, 2000] y) {
            a = MatMul(x, w)  h = Tanh(a)  y = MatMul(h, head)
        }""",
        w=normal(8, 8),
        head=normal(8, 2000),
    )
    batch = normal(1, 203, 8), np.where(np.arange(203) % 50, np.arange(203), -100)[None]
    plain = onnxtrain.Trainer(model)
    report = plain.memory(*batch)
    limit = report.total(report.plain) - report.plain.activations * 2 // 3
    limited = onnxtrain.Trainer(model, memory_limit=limit)
    assert "head in" in limited.memory(*batch).planned.name
    assert_same(limited.gradients(*batch), plain.gradients(*batch))


def test_a_refusal_gives_the_least_that_fits_and_changes_nothing():
    model, batch = layers(4, 32), rows_of(500, 32)
    trainer = onnxtrain.Trainer(model, memory_limit=1000)
    before = state_of(trainer)
    limit = least_limit(lambda: trainer.train_step(*batch))
    assert state_of(trainer) == before
    assert trainer.memory(*batch).planned is None
    assert np.isfinite(onnxtrain.Trainer(model, memory_limit=limit).train_step(*batch))
    tighter = onnxtrain.Trainer(model, memory_limit=limit - 1000)
    assert least_limit(lambda: tighter.train_step(*batch)) == limit


def test_an_error_names_its_place_in_the_whole_batch():
    model, (x, labels) = layers(4, 32), rows_of(500, 32)
    report = onnxtrain.Trainer(model).memory(x, labels)
    labels[499] = 7
    with pytest.raises(onnxtrain.Error, match=r"label 7 at \[499\]"):
        onnxtrain.Trainer(model, memory_limit=report.total(report.least)).train_step(x, labels)


def test_shorter_batches_reuse_the_choice_and_longer_ones_revisit_it(bert):
    options = {"skip_padding": False}
    plain = onnxtrain.Trainer(bert, **options)
    report = plain.memory(*text(6, 48))
    limit = report.total(report.plain) - report.plain.activations // 2
    limited = onnxtrain.Trainer(bert, memory_limit=limit, **options)
    for length, compilations in [(48, 1), (45, 1), (31, 1), (20, 1), (100, 2), (90, 2), (47, 2)]:
        batch = text(6, length)
        assert_same(limited.gradients(*batch), plain.gradients(*batch))
        assert limited.compilations == compilations, length


def test_a_module_accumulates_the_same_gradients_under_a_limit(tmp_path):
    names = ["w0", "w1", "w2", "w3", "head"]
    options = {"loss": LossType.CrossEntropyLoss, "optimizer": OptimType.AdamW}
    generate_artifacts(layers(4, 16), names, artifact_directory=tmp_path, **options)
    x, labels = rows_of(301, 16)

    def two_calls(**options):
        state = api.CheckpointState.load_checkpoint(tmp_path / "checkpoint")
        module = api.Module(tmp_path / "training_model.onnx", state, **options)
        losses = [float(module(x, labels)), float(module(-x, labels))]
        return losses, {name: parameter.grad.copy() for name, parameter in state.parameters}

    losses, gradients = two_calls()
    limit = least_limit(lambda: two_calls(memory_limit=1)) + 8000
    assert limit < 4 * x.nbytes
    limited_losses, limited_gradients = two_calls(memory_limit=limit)
    assert limited_losses == pytest.approx(losses, rel=1e-5)
    assert_same(limited_gradients, gradients)


GROWTH = """
import re, sys, numpy, onnxtrain
def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
batch = numpy.ones((40000, 64), numpy.float32), numpy.zeros(40000, numpy.int64)
trainer = onnxtrain.Trainer(sys.argv[1], memory_limit=eval(sys.argv[2]))
trainer.train_step(batch[0][:100], batch[1][:100])
trainer.memory(*batch)  # Compiling takes some memory too, which the limit does not cover.
before = peak()
trainer.train_step(*batch)
print(peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_the_measured_peak_stays_under_the_limit(tmp_path):
    onnx.save(layers(6, 64), tmp_path / "model.onnx")

    def growth(limit):
        command = [sys.executable, "-c", GROWTH, tmp_path / "model.onnx", str(limit)]
        return int(subprocess.run(command, check=True, capture_output=True).stdout)

    assert growth(25_000_000) < 25_000_000 < growth(None) / 2


def test_inspect_shows_the_memory_for_a_shape(bert):
    def inspect(*flags):
        command = ["onnxtrain", "inspect", bert, "--memory", *flags]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    shown = inspect("--shape", "input_ids=4x64").stdout
    ones = np.ones((4, 64), np.int64)
    assert shown.endswith(str(onnxtrain.Trainer(bert).memory(ones, ones, ones)))
    for line in "Optimizer state", "recompute gelu", "recompute layers:4", "batch in 4 parts":
        assert line in shown
    assert "Give its shape, as --shape input_ids=" in inspect().stderr
    assert "--shape takes NAME=SIZES" in inspect("--shape", "input_ids=4,64").stderr
