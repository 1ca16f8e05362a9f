"""Bad input gets a message that says what is wrong, and changes nothing."""

import numpy as np
import onnx
import pytest

import onnxtrain
from onnxtrain.optim import SGD, AdamW
from support import classifier, examples, normal, parse, state_of

X, LABELS = examples(8)


def with_value(array, place, value):
    changed = array.astype(np.result_type(array, value))
    changed[place] = value
    return changed


@pytest.mark.parametrize(
    ("arrays", "named", "message"),
    [
        (
            (X[:, :3], LABELS),
            {},
            r"input 'x' takes float32\[batch, 4\], but was given float32\[8, 3\]",
        ),
        ((LABELS, X), {}, "input 'x' takes"),
        ((X, LABELS[:5]), {}, r"target \[.*5\] does not fit the output \[batch=8, 3\]"),
        ((X,), {}, "the target is missing"),
        ((X, LABELS, X), {}, "3 arrays were given"),
        ((X,), {"lables": LABELS}, "no input 'lables'"),
        ((X, LABELS), {"x": X}, "given twice"),
        ((X, None), {}, "array 2 is a NoneType"),
        ((X, LABELS.astype(str)), {}, "array 2 .* does not hold real numbers"),
        ((X.astype(complex), LABELS), {}, "array 1 .* does not hold real numbers"),
        ((X, with_value(LABELS, 5, 3)), {}, r"label 3 at \[5\] is out of range.* 0 to 2"),
        ((X, with_value(LABELS, 2, -1)), {}, r"label -1 at \[2\]"),
        ((X, with_value(LABELS, 2, 0.5)), {}, "label 0.5 .* whole number"),
        ((X, normal(8, 3)), {}, "must be a probability"),
        ((with_value(X, (1, 2), np.nan), LABELS), {}, r"not finite.* nan at \[1, 2\] of input 'x'"),
        ((with_value(X, (1, 2), np.inf), LABELS), {}, "not finite"),
        ((X[:1], LABELS[:1]), {}, "BatchNormalization.*more than one value"),
        ((X[:0], LABELS[:0]), {}, "empty"),
    ],
)
def test_a_bad_batch(arrays, named, message):
    trainer, untouched = onnxtrain.Trainer(classifier()), onnxtrain.Trainer(classifier())
    with pytest.raises(onnxtrain.Error, match=message):
        trainer.train_step(*arrays, **named)
    assert trainer.train_step(X, LABELS) == untouched.train_step(X, LABELS)
    assert state_of(trainer) == state_of(untouched)


def test_a_finite_loss_with_an_infinite_gradient():
    graph = "net (float[2] x) => (float[2] y) { z = Mul(x, p) y = Sqrt(z) }"
    trainer = onnxtrain.Trainer(parse(graph, p=np.zeros(2, np.float32)), "mse")
    before = state_of(trainer)
    with pytest.raises(onnxtrain.Error, match=r"gradient .* 'p' .* not finite"):
        trainer.train_step([1, 1], [1, 1])
    assert state_of(trainer) == before


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([1, 5], r"Gather.*index 5 at \[1\] is out of range"),
        ([1, 2**32 + 1], "input 'ids' holds a value that does not fit the model's int32"),
        ([1.0, 2.0], "input 'ids' takes int32.*Give it integers"),
    ],
)
def test_bad_indices(ids, message):
    graph = "net (int32[n] ids) => (float[n, 3] y) { y = Gather(table, ids) }"
    with pytest.raises(onnxtrain.Error, match=message):
        onnxtrain.Trainer(parse(graph, table=normal(5, 3))).train_step(ids, [0, 1])


def test_inputs_that_disagree():
    graph = "net (float[n, 3] a, float[n, 3] b) => (float[n, 3] y) { c = Mul(a, p) y = Add(b, c) }"
    with pytest.raises(onnxtrain.Error, match="axis 'n' is 2 in input 'a' but 4 in input 'b'"):
        onnxtrain.Trainer(parse(graph, p=normal(3))).train_step(normal(2, 3), normal(4, 3), [0, 1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"data": (X, with_value(LABELS, 7, 9))},
            r"training data, in the batch from row 6.*label 9",
        ),
        ({"data": (with_value(X, (7, 0), np.nan), LABELS)}, "from row 6.*not finite"),
        ({"validation": (X, LABELS + 3)}, "validation data.*label"),
        ({"validation": (X[:, :2], LABELS)}, "validation data.*input 'x' takes"),
        ({"data": (X, LABELS[:7])}, "8 rows, but the target has 7"),
        ({"data": (X[:0], LABELS[:0])}, "no rows"),
        ({"data": {"a": X, "b": X, "c": LABELS}}, "cannot be told among 'a', 'b', 'c'"),
        ({"data": X}, "must be a tuple"),
        ({"data": "missing.npz"}, "missing.npz"),
        ({"checkpoint": "no/such/folder/run.ckpt"}, "cannot write"),
        ({"batch_size": 0}, "batch_size is 0"),
        ({"epochs": -1}, "epochs is -1"),
    ],
)
def test_fit_finds_bad_input_before_it_trains(options, message):
    trainer = onnxtrain.Trainer(classifier())
    before = state_of(trainer)
    with pytest.raises(onnxtrain.Error, match=message):
        trainer.fit(**{"data": (X, LABELS), "batch_size": 2, "shuffle": False, **options})
    assert state_of(trainer) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "crossentropy"}, "'crossentropy' is unknown. Choose cross_entropy"),
        ({"loss": "mse", "label_smoothing": 0.1}, "for cross_entropy"),
        ({"label_smoothing": 2}, "label_smoothing is 2"),
        ({"trainable": ["w1", "fc*"]}, r"'fc\*' in trainable matches no parameter.*'w1'"),
        ({"frozen": "w3"}, "'w3' in frozen matches no parameter"),
        ({"frozen": "*"}, "nothing .* would train"),
        ({"trainable": []}, "nothing .* would train"),
        ({"output": "scores"}, "no output 'scores'"),
        ({"threads": 0}, "threads is 0"),
        ({"optimizer": AdamW(lr=-1)}, "lr is -1"),
        ({"optimizer": AdamW(betas=(0.9, 1))}, "beta is 1"),
        ({"optimizer": SGD(nesterov=True)}, "nesterov needs a momentum"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(onnxtrain.Error, match=message):
        onnxtrain.Trainer(classifier(), **options)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "it is empty"),
        (classifier().SerializeToString()[:-40], "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"PK\x03\x04 a checkpoint", "torch.onnx.export"),
    ],
    ids=["empty", "cut", "lfs", "zip"],
)
def test_a_file_that_is_no_model(tmp_path, contents, message):
    (tmp_path / "model.onnx").write_bytes(contents)
    with pytest.raises(onnxtrain.Error, match=f"model.onnx' is not an ONNX model.*{message}"):
        onnxtrain.Trainer(tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Add(p, nowhere)", "reads 'nowhere', which nothing makes"),
        ("a = Add(p, y) y = Add(a, x)", "cycle"),
        ("y = Add(p, x) y = Neg(x)", "'y', which is already defined"),
        ("y = Add(p)", "Add.*input size 1"),
        ("y = MatMul(x, p)", r"MatMul.*cannot multiply \[2, 3\] by \[2, 3\]"),
        ("a = custom.Foo(p) y = custom.Bar(a, x)", "custom.Bar at 'y'; custom.Foo at 'a'"),
    ],
)
def test_a_broken_graph(nodes, message):
    model = parse(f"net (float[2, 3] x) => (float[2, 3] y) {{ {nodes} }}", p=normal(2, 3))
    with pytest.raises(onnxtrain.Error, match=message):
        onnxtrain.Trainer(model, "mse").train_step(normal(2, 3), normal(2, 3))


def test_bad_external_data(tmp_path):
    path = tmp_path / "m.onnx"
    onnx.save(classifier(), path, save_as_external_data=True, size_threshold=0, location="m.data")
    with pytest.raises(onnxtrain.Error, match="Give the model's path"):
        onnxtrain.Trainer(path.read_bytes())
    (tmp_path / "m.data").write_bytes(bytes(130))
    with pytest.raises(onnxtrain.Error, match=r"'b1'.*beyond the end of 'm\.data'"):
        onnxtrain.Trainer(path)
    path.write_bytes(path.read_bytes().replace(b"m.data", b"../m.d"))
    with pytest.raises(onnxtrain.Error, match="outside the model's folder"):
        onnxtrain.Trainer(path)


def test_damaged_models_never_crash():
    whole = classifier().SerializeToString()
    random = np.random.default_rng(0)
    refused = 0
    for _ in range(1500):
        damaged = bytearray(whole)
        damaged[random.integers(len(whole))] = random.integers(256)
        try:
            onnxtrain.Trainer(damaged, threads=1).train_step(X, LABELS)
        except onnxtrain.Error:
            refused += 1
    assert refused > 300
