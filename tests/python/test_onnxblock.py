"""Blocks, losses that are graphs, and the Python front of generate_artifacts."""

import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F  # noqa: N812

import onnxtrain
from onnxtrain import Error, _protos, api, backend, onnxblock
from onnxtrain.artifacts import LossType, OptimType, generate_artifacts
from onnxtrain.onnxblock import blocks, loss, optim
from support import classifier, examples, normal, parse

ROOT = Path(__file__).parents[2]
REAL_ORT = ROOT / ".env/ort/bin/python"
W, V = normal(4, 3), normal(4, 2)
X, TARGET, LABELS = normal(5, 4), normal(5, 3), np.array([0, 2, 1, 1, 2])
SHARES = 1 / (1 + np.exp(-TARGET))
WEIGHTS = np.array([1, 2, 0.5])

pytestmark = pytest.mark.filterwarnings("error::UserWarning:onnxtrain")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def linear():
    return parse("net (float[n, 4] x) => (float[n, 3] y) { y = MatMul(x, w) }", w=W)


def two_heads(opset=17):
    nodes = "{ y = MatMul(x, w)\n z = MatMul(x, v) }"
    return parse(f"net (float[n, 4] x) => (float[n, 3] y, float[n, 2] z) {nodes}", opset, w=W, v=V)


def opened():
    state = api.CheckpointState.load_checkpoint("checkpoint")
    return state, api.Module("training_model.onnx", state, "eval_model.onnx")


def assert_artifacts_match(function, weights, *batch):
    """`function` takes the batch and then the weights as tensors, and gives the loss."""
    state, module = opened()
    leaves = [torch.tensor(w, dtype=torch.float64, requires_grad=True) for w in weights.values()]
    tensors = [torch.tensor(a.astype(float) if a.dtype.kind == "f" else a) for a in batch]
    expected = function(*tensors, *leaves)
    expected.backward()
    result = module(*batch)
    first = result[0] if isinstance(result, tuple) else result
    np.testing.assert_allclose(first, expected.item(), rtol=1e-5)
    for name, leaf in zip(weights, leaves, strict=True):
        np.testing.assert_allclose(state.parameters[name].grad, leaf.grad, rtol=1e-4, atol=1e-5)
    return result


def forward(build, model):
    block = type("Built", (onnxblock.ForwardBlock,), {"build": lambda self: build()})()
    with onnxblock.base(model):
        block()
    onnx.checker.check_model(block.to_model_proto(), full_check=True)
    return block.to_model_proto()


Y = X @ W
BLOCKS = {
    "arithmetic": (
        lambda: blocks.Div()(blocks.Sub()("y", blocks.Constant(2)()), blocks.Add()("y", "y")),
        (Y - 2) / (2 * Y),
    ),
    "pow": (lambda: blocks.Mul()(blocks.Pow(3)("y"), blocks.Neg()("y")), -(Y**4)),
    "log": (lambda: blocks.Log()(blocks.Sigmoid()(blocks.Abs()("y"))), -np.log1p(np.exp(-abs(Y)))),
    "mean": (lambda: blocks.ReduceMean()("y"), Y.mean(keepdims=True)),
    "sum": (lambda: blocks.ReduceSum(keepdims=False)("y"), Y.sum()),
    "norm": (lambda: blocks.ReduceAllL2()("y", "w"), np.sqrt(np.sum(Y**2) + np.sum(W**2))),
    "clip": (lambda: blocks.Clip(clip_max=1)(blocks.Clip(-1)("y")), Y.clip(-1, 1)),
    "cast": (lambda: blocks.Cast(onnx.TensorProto.INT64)("y"), Y.astype(np.int64)),
    "pass": (lambda: blocks.PassThrough()("y"), Y),
    "encoder": (
        lambda: blocks.LabelEncoder(0.5, keys_int64s=[0, -1], values_floats=[7, 8])(
            blocks.Cast(onnx.TensorProto.INT64)("y")
        ),
        np.select([Y.astype(int) == 0, Y.astype(int) == -1], [7, 8], 0.5).astype(np.float32),
    ),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_computes_its_formula(name):
    build, expected = BLOCKS[name]
    (result,) = backend.prepare(forward(build, linear())).run([X])
    np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-6, strict=True)


def test_blocks_add_inputs_weights_and_sequences():
    def build():
        layer = blocks.Linear(3, 2, alpha=2)(blocks.Add()("y", blocks.InputLike("y")("shift")))
        return blocks.SequenceConstruct()(layer, layer)

    model = forward(build, linear())
    weight, bias = map(onnx.numpy_helper.to_array, model.graph.initializer[1:])
    ((first, _),) = backend.prepare(model).run({"x": X, "shift": TARGET})
    np.testing.assert_allclose(first, 2 * (Y + TARGET) @ weight + bias, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    ("name", "settings", "target"),
    [
        ("MSELoss", {}, TARGET),
        ("L1Loss", {}, TARGET),
        ("BCEWithLogitsLoss", {"weight": WEIGHTS, "pos_weight": WEIGHTS[::-1].copy()}, SHARES),
        ("CrossEntropyLoss", {"weight": WEIGHTS, "ignore_index": 1}, LABELS),
    ],
)
def test_a_loss_block_matches_pytorch(name, settings, target, reduction):
    generate_artifacts(linear(), ["w"], loss=getattr(loss, name)(reduction=reduction, **settings))
    tensors = {k: torch.tensor(v) if k.endswith("weight") else v for k, v in settings.items()}
    theirs = getattr(torch.nn, name)(reduction=reduction, **tensors)
    if reduction != "none":
        assert_artifacts_match(lambda x, t, w: theirs(x @ w, t), {"w": W}, X, target)
        return
    wide = torch.tensor(target.astype(float) if target.ndim == 2 else target)
    expected = theirs(torch.tensor(Y).double(), wide)
    np.testing.assert_allclose(opened()[1].eval()(X, target), expected, rtol=1e-4, atol=1e-6)


def test_bce_is_finite_for_large_logits():
    generate_artifacts(linear(), ["w"], loss=loss.BCEWithLogitsLoss())
    function = F.binary_cross_entropy_with_logits
    assert_artifacts_match(lambda x, t, w: function(x @ w, t), {"w": W}, X * 200, SHARES.round())


def test_cross_entropy_takes_classes_second_if_the_labels_say_so():
    head = "net (float[n, 3, 4] x, int64[n, 3] labels) => (float[n, 3, 3] last, float[n, 3, 2] y)"
    model = parse(head + "{ last = MatMul(x, w)\n y = MatMul(x, v) }", w=W, v=V)
    model.graph.input[1].type.tensor_type.shape.dim[1].dim_value = 2
    generate_artifacts(model, ["v"], loss=loss.CrossEntropyLoss(), loss_input_names=["y"])
    batch = normal(2, 3, 4), np.array([[0, 2], [1, 2]])
    assert_artifacts_match(lambda x, t, v: F.cross_entropy(x @ v, t), {"v": V}, *batch)


class ThreeLosses(onnxblock.Block):
    def __init__(self):
        super().__init__()
        self.add = blocks.Add()

    def build(self, images, scores, features):
        mse = loss.MSELoss()(images, "pixels")
        bce = loss.BCEWithLogitsLoss()(scores, "present")
        return self.add(self.add(mse, bce), loss.L1Loss()(features, "sparse")), mse


def three_loss_model():
    model = parse(
        """net (float[n, 2, 2, 4] x) => (float[n, 2, 2, 3] images, float[n, 2, 2] scores) {
            images = MatMul(x, w)
            features = MatMul(x, v)
            scores = ReduceMean<axes = [2], keepdims = 0>(features)
        }""",
        w=W,
        v=V,
    )
    batch = normal(3, 2, 2, 4), normal(3, 2, 2, 3), normal(3, 2, 2).clip(0, 1), normal(3, 2, 2, 2)
    return model, batch


def test_three_losses_of_different_ranks_add_up_to_a_scalar():
    def function(x, pixels, present, sparse, w, v):
        bce = F.binary_cross_entropy_with_logits((x @ v).mean(2), present)
        return F.mse_loss(x @ w, pixels) + bce + F.l1_loss(x @ v, sparse)

    model, batch = three_loss_model()
    names = ["images", "scores", "features"]
    generate_artifacts(
        model,
        ["w", "v"],
        loss=ThreeLosses(),
        loss_input_names=names,
        additional_output_names=["scores"],
    )
    total, mse, scores = assert_artifacts_match(function, {"w": W, "v": V}, *batch)
    assert (total.shape, scores.shape) == ((), (3, 2, 2))
    assert mse == pytest.approx(np.mean((batch[0] @ W - batch[1]) ** 2), rel=1e-5)
    with pytest.raises(Error, match=r"ThreeLosses.build takes .* loss_input_names"):
        generate_artifacts(model, ["w"], loss=ThreeLosses())


@pytest.mark.parametrize("given", [LossType.CrossEntropyLoss, loss.CrossEntropyLoss()])
def test_cross_entropy_finds_the_logits_among_a_decoders_outputs(given):
    caches = [f"present_{i}" for i in range(64)]
    outputs = ", ".join(f"float[n, t, 4] {name}" for name in caches)
    nodes = "\n".join(f"{name} = Neg(h)" for name in caches)
    model = parse(
        f"""net (int64[n, t] ids) => (float[n, t, 3] logits, {outputs}) {{
            h = Gather(table, ids)\n logits = MatMul(h, w)\n {nodes} }}""",
        table=X,
        w=W,
    )
    with pytest.warns(UserWarning, match="'logits' of the 65 outputs") as caught:
        generate_artifacts(model, ["table", "w"], loss=given)
    assert caught[0].filename == __file__
    ids = np.arange(10).reshape(2, 5) % 5

    def function(ids, labels, table, w):
        return F.cross_entropy((table[ids] @ w).flatten(0, 1), labels.flatten())

    assert_artifacts_match(function, {"table": X, "w": W}, ids, ids % 3)


class DetectorLoss(torch.nn.Module):
    def forward(self, coarse, fine, boxes, present, classes):
        heads = torch.cat([coarse, fine], 1)
        centre, half = heads[..., :2].sigmoid(), heads[..., 2:4].exp() / 2
        low = torch.maximum(centre - half, boxes[..., :2])
        overlap = (torch.minimum(centre + half, boxes[..., 2:]) - low).clamp(min=0)
        sides = boxes[..., 2:] - boxes[..., :2]
        shared = overlap[..., 0] * overlap[..., 1]
        union = 4 * half[..., 0] * half[..., 1] + sides[..., 0] * sides[..., 1] - shared
        iou = ((1 - shared / union) * present).mean()
        objectness = F.binary_cross_entropy_with_logits(heads[..., 4], present)
        return iou + objectness + F.cross_entropy(heads[..., 5:].transpose(1, 2), classes), iou


def detector(opset):
    """Writes the loss, and gives the model, its weights and a batch of another size."""
    weights = {"w": normal(4, 8) / 3, "v": normal(4, 8, seed=1) / 3}
    head = "net (float[n, 3, 4] x) => (float[n, 3, 8] p3, float[n, 3, 8] p4)"
    model = parse(head + "{ p3 = MatMul(x, w)\n p4 = MatMul(x, v) }", **weights)
    corner = abs(normal(5, 6, 2)) / 4
    boxes = np.concatenate([corner, corner + 0.6], -1)
    targets = boxes, (normal(5, 6) > 0).astype(np.float32), np.arange(30).reshape(5, 6) % 3
    names = ["coarse", "fine", "boxes", "present", "classes"]
    sample = torch.ones(2, 3, 8), torch.ones(2, 3, 8), *(torch.tensor(t[:2]) for t in targets)
    file = io.BytesIO()
    torch.onnx.export(
        DetectorLoss(),
        sample,
        file,
        input_names=names,
        output_names=["total", "iou"],
        dynamic_axes={name: {0: "rows"} for name in names},
        opset_version=opset,
        dynamo=False,
    )
    Path("loss.onnx").write_bytes(file.getvalue())
    return model, weights, (normal(5, 3, 4), *targets)


@pytest.mark.parametrize("opset", [17, 13])
def test_a_detector_loss_from_pytorch(opset):
    model, weights, batch = detector(opset)
    generate_artifacts(model, list(weights), loss="loss.onnx")

    def function(x, boxes, present, classes, w, v):
        return DetectorLoss()(x @ w, x @ v, boxes, present, classes)[0]

    assert_artifacts_match(function, weights, *batch)
    module = opened()[1]
    assert module.input_names() == ["x", "boxes", "present", "classes"]
    assert module.output_names() == ["total", "iou"]


def test_a_loss_graph_reads_outputs_and_inputs_by_name_and_keeps_its_own_names_apart():
    graph = parse(
        """loss (float[k, 2] wanted, float[k, 4] x, float[k, 2] z) => (float y) {
            d = Sub(z, wanted)
            e = MatMul(x, w)
            f = Mul(d, e)
            y = ReduceMean<keepdims = 0>(f)
        }""",
        opset=13,
        w=V * 2,
    )
    model = two_heads(opset=18)
    before = model.SerializeToString(), graph.SerializeToString()
    generate_artifacts(model, ["v"], loss=graph)
    assert (model.SerializeToString(), graph.SerializeToString()) == before

    def function(x, wanted, v):
        return ((x @ v - wanted) * (x @ torch.tensor(V * 2.0).double())).mean()

    assert_artifacts_match(function, {"v": V}, X, normal(5, 2))
    with pytest.raises(Error, match=r"loss graph takes %wanted.* but is given %y"):
        generate_artifacts(model, ["v"], loss=graph, loss_input_names=["y"])


def save_external(name="source/model.onnx"):
    Path(name).parent.mkdir()
    weights = {"w": normal(4, 300) / 4, "v": normal(300, 3) / 9}
    nodes = "{ h = MatMul(x, w)\n y = MatMul(h, v) }"
    model = parse("net (float[n, 4] x) => (float[n, 3] y)" + nodes, **weights)
    onnx.save(model, name, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return name, weights


@pytest.mark.parametrize(
    ("given", "function"),
    [
        (LossType.L1Loss, F.l1_loss),
        (loss.MSELoss(), F.mse_loss),
        (loss.BCEWithLogitsLoss(), F.binary_cross_entropy_with_logits),
    ],
)
def test_external_data_works_with_each_kind_of_loss(given, function):
    path, weights = save_external()
    generate_artifacts(path, list(weights), loss=given, optimizer=optim.SGD())
    assert_artifacts_match(lambda x, t, w, v: function(x @ w @ v, t), weights, X, SHARES)
    assert sorted(p.name for p in Path("source").iterdir()) == ["model.onnx", "weights.bin"]
    with pytest.raises(Error, match=r"'weights.bin'. Give the model's path"):
        generate_artifacts(onnx.load(path, load_external_data=False), ["w"], loss=given)


def test_a_proto_too_large_to_serialize_goes_through_a_file(monkeypatch):
    monkeypatch.setattr(_protos, "_MOST_INLINE_BYTES", 100)
    path, weights = save_external()
    generate_artifacts(onnx.load(path), list(weights), loss=loss.MSELoss())
    assert_artifacts_match(lambda x, t, w, v: F.mse_loss(x @ w @ v, t), weights, X, TARGET)


class Classifier(onnxblock.TrainingBlock):
    def build(self, logits):
        return loss.CrossEntropyLoss()(logits)


def write_by_hand(model, optimizer, trainable, frozen=()):
    block = Classifier()
    for name in [*trainable, *frozen]:
        block.requires_grad(name, name in trainable)
    with onnxblock.base(model):
        block(model.graph.output[0].name)
    for proto, name in zip(block.to_model_proto(), ["training", "eval"], strict=True):
        onnx.save(proto, f"{name}_model.onnx")
    with onnxblock.empty_base():
        optimizer(block.parameters())
    onnx.save(optimizer.to_model_proto(), "optimizer_model.onnx")
    onnxblock.save_checkpoint(block.parameters(), "checkpoint")
    return block


def curve(batch, steps=5):
    state, module = opened()
    optimizer = api.Optimizer("optimizer_model.onnx", module)
    optimizer.set_learning_rate(0.05)
    losses = []
    for _ in range(steps):
        result = module(*batch)
        losses.append((result[0] if isinstance(result, tuple) else result).item())
        optimizer.step()
        module.lazy_reset_grad()
    return state, losses


def test_a_training_block_and_its_checkpoint_go_round():
    model = classifier()
    block = write_by_hand(model, optim.SGD(), ["w2", "w1"], ["b1"])
    names = [[tensor.name for tensor in tensors] for tensors in block.parameters()]
    assert names == [["w1", "w2"], ["b1", "mean", "var"]]
    assert model == classifier()
    state, _ = curve(examples(16))
    api.CheckpointState.save_checkpoint(state, "trained")
    onnxblock.load_checkpoint_to_model("trained", model)
    for tensor, old in zip(model.graph.initializer, classifier().graph.initializer, strict=True):
        assert (tensor != old) == (tensor.name in ("w1", "w2", "mean", "var")), tensor.name
        if tensor.name in state.parameters:
            values = onnx.numpy_helper.to_array(tensor)
            np.testing.assert_array_equal(values, state.parameters[tensor.name].data)

    onnxblock.save_checkpoint(block.parameters(), "nominal", nominal_checkpoint=True)
    assert Path("nominal").stat().st_size < Path("checkpoint").stat().st_size
    with pytest.raises(Error, match="no initializer of the model is in 'trained'"):
        onnxblock.load_checkpoint_to_model("trained", linear())


def test_clipped_sgd_matches_pytorch():
    write_by_hand(linear(), optim.SGD(clip_grad=optim.ClipGradNorm(0.1)), ["w"])
    w = torch.tensor(W, requires_grad=True)
    sgd = torch.optim.SGD([w], 0.05)
    for _ in range(5):
        sgd.zero_grad()
        F.cross_entropy(torch.tensor(X) @ w, torch.tensor(LABELS)).backward()
        assert torch.nn.utils.clip_grad_norm_(w, 0.1) > 0.1
        sgd.step()
    np.testing.assert_allclose(curve((X, LABELS))[0].parameters["w"].data, w.detach(), atol=1e-6)


@pytest.mark.parametrize("kind", OptimType)
def test_the_enums_are_the_blocks_with_their_defaults(kind):
    generate_artifacts(linear(), ["w"], loss=LossType.CrossEntropyLoss, optimizer=kind)
    expected = curve((X, LABELS))[1]
    write_by_hand(linear(), getattr(optim, kind.name)(), ["w"])
    assert curve((X, LABELS))[1] == pytest.approx(expected, rel=1e-6)


IN_REAL_ORT = """
import json, os, sys
import numpy as np
from system_ort import skip_training_package_init
skip_training_package_init()
from onnxruntime.training.api import CheckpointState, Module, Optimizer
curves = []
for folder in sys.argv[1:]:
    os.chdir(folder)
    state = CheckpointState.load_checkpoint("checkpoint")
    module = Module("training_model.onnx", state, "eval_model.onnx")
    optimizer = Optimizer("optimizer_model.onnx", module)
    optimizer.set_learning_rate(0.05)
    curves.append([])
    for _ in range(5):
        result = module(*np.load("batch.npz").values())
        curves[-1].append((result[0] if isinstance(result, tuple) else result).item())
        optimizer.step()
        module.lazy_reset_grad()
print(json.dumps(curves))
"""


@pytest.mark.skipif(not REAL_ORT.exists(), reason="needs environments/ort.yml")
def test_onnx_runtime_trains_what_blocks_made(tmp_path, monkeypatch):
    def by_hand():
        adam = optim.AdamW(False, (0.8, 0.9), 1e-4, 0.1, optim.ClipGradNorm(0.1))
        write_by_hand(linear(), adam, ["w"])
        return X, LABELS

    def summed():
        model, batch = three_loss_model()
        names = ["images", "scores", "features"]
        sgd = optim.SGD(optim.ClipGradNorm(0.5))
        generate_artifacts(model, ["w", "v"], None, ThreeLosses(), sgd, loss_input_names=names)
        return batch

    def from_a_graph():
        model, weights, batch = detector(17)
        generate_artifacts(model, list(weights), None, "loss.onnx", optim.AdamW())
        return batch

    folders, ours = [], []
    for write in (by_hand, summed, from_a_graph):
        folders.append(tmp_path / write.__name__)
        folders[-1].mkdir()
        monkeypatch.chdir(folders[-1])
        batch = write()
        np.savez("batch.npz", *batch)
        ours.append(curve(batch)[1])
    theirs = subprocess.check_output(
        [REAL_ORT, "-E", "-c", IN_REAL_ORT, *folders], cwd=ROOT / "bench"
    )
    np.testing.assert_allclose(json.loads(theirs), ours, rtol=1e-5)
    assert all(losses[-1] < losses[0] for losses in ours)


def test_an_enum_loss_needs_no_onnx_package():
    onnx.save(linear(), "model.onnx")
    script = """
import sys
sys.modules["onnx"] = None
from onnxtrain.artifacts import LossType, OptimType, generate_artifacts
generate_artifacts("model.onnx", ["w"], loss=LossType.MSELoss, optimizer=OptimType.SGD)"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert_artifacts_match(lambda x, t, w: F.mse_loss(x @ w, t), {"w": W}, X, TARGET)


def test_the_options_reach_the_files():
    with pytest.warns(UserWarning, match=r"unknown \['prefx'\]"):
        generate_artifacts(
            linear(),
            ["w"],
            None,
            loss.MSELoss(),
            optim.SGD(),
            b"out",
            "a_",
            nominal_checkpoint=True,
            prefx=1,
        )
    names = "checkpoint eval_model.onnx nominal_checkpoint optimizer_model.onnx training_model.onnx"
    assert sorted(p.name for p in Path("out").iterdir()) == [f"a_{n}" for n in names.split()]
    with pytest.warns(UserWarning, match="no gradient reaches 'w'"):
        generate_artifacts(linear(), ["w"], loss=loss.MSELoss(), stop_gradient=["y"])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"ort_format": True}, Error, "python -m onnxruntime.tools.convert_onnx_models_to_ort . -"),
        ({"loss": "mse"}, Error, "'mse' cannot be loaded"),
        ({"loss": 1}, TypeError, "loss must be a LossType"),
        ({"loss": Classifier()}, TypeError, "must not be a TrainingBlock"),
        ({"loss_input_names": ["q"]}, Error, "is given 'q', which is not the name of a value"),
        ({"optimizer": onnxtrain.optim.SGD()}, TypeError, "optimizer must be an OptimType"),
        ({"requires_grad": ["q"], "optimizer": optim.SGD()}, Error, "requires_grad"),
        ({"custom_op_library": "absent.so"}, Error, "'absent.so' cannot be loaded"),
    ],
)
def test_a_refusal_writes_nothing(options, error, message):
    with pytest.raises(error, match=message):
        generate_artifacts(linear(), **{"requires_grad": ["w"], "loss": loss.MSELoss()} | options)
    assert not list(Path().iterdir())


def test_a_block_says_how_it_is_misused():
    with pytest.raises(Error, match=r"inside `with onnxblock.base"):
        blocks.Neg()("y")
    with pytest.raises(Error, match="has built nothing yet"):
        Classifier().parameters()
    with pytest.raises(Error, match=r"Built.build returned None"):
        forward(lambda: None, linear())
    with pytest.raises(Error, match="reduction is 'max'"):
        loss.MSELoss("max")


def test_artifacts_need_the_gradients_that_they_were_made_with(request):
    def register():
        onnxtrain.register_gradient_definition("::Round", [("Identity", ["GO(0)"], ["GI(0)"])])
        onnxtrain.register_custom_stop_gradient_edges("::Add", [1])

    def function(x, target, w):
        return F.mse_loss(x @ w + (x @ w).round().detach(), target)

    for key in ("::Round", "::Add"):
        request.addfinalizer(lambda key=key: onnxtrain.unregister_custom_op(key))
    register()
    nodes = "{ h = MatMul(x, w)\n r = Round(h)\n y = Add(r, h) }"
    model = parse("net (float[n, 4] x) => (float[n, 3] y)" + nodes, w=W)
    generate_artifacts(model, ["w"], loss=LossType.MSELoss)
    assert_artifacts_match(function, {"w": W}, X, TARGET)
    for key, call in {
        "::Round": "gradient_definition",
        "::Add": "custom_stop_gradient_edges",
    }.items():
        register()
        onnxtrain.unregister_custom_op(key)
        with pytest.raises(Error, match=f"generated after register_{call}.'{key}'"):
            opened()


def test_blocks_follow_an_old_opset_and_spare_the_models_file():
    class Clipped(onnxblock.Block):
        def build(self, y):
            return loss.MSELoss()(blocks.Clip(-1, 1)(y))

    model = linear()
    model.opset_import[0].version = 9
    onnx.save(model, "eval_model.onnx")
    with pytest.raises(Error, match="it is the model"):
        generate_artifacts("eval_model.onnx", ["w"], loss=Clipped())
    with pytest.raises(Error, match="opset 12 or later"):
        generate_artifacts(model, ["w"], loss=loss.CrossEntropyLoss())
    generate_artifacts(model, ["w"], loss=Clipped())
    assert_artifacts_match(lambda x, t, w: F.mse_loss((x @ w).clip(-1, 1), t), {"w": W}, X, TARGET)


def test_a_custom_op_trains_from_artifacts(request):
    request.addfinalizer(lambda: onnxtrain.unregister_custom_op("custom::Wave"))
    onnxtrain.register_custom_op("custom::Wave", np.sin)
    nodes = "{ h = MatMul(x, w)\n y = custom.Wave(h) }"
    model = parse("net (float[n, 4] x) => (float[n, 3] y)" + nodes, w=W)
    with pytest.raises(Error, match="'custom::Wave' has no gradient"):
        generate_artifacts(model, ["w"], loss=LossType.MSELoss)
    gradient = [("Cos", ["I(0)"], ["slope"]), ("Mul", ["GO(0)", "slope"], ["GI(0)"])]
    onnxtrain.register_gradient_definition("custom::Wave", gradient)
    generate_artifacts(model, ["w"], loss=loss.MSELoss())
    assert_artifacts_match(lambda x, t, w: F.mse_loss((x @ w).sin(), t), {"w": W}, X, TARGET)
