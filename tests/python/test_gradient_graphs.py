"""Gradient graphs, as stock onnxruntime runs them."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch.nn.functional import cross_entropy

import onnxtrain
from gradient_models import MODELS, cnn, exported, images
from onnxtrain import GradientGraphBuilder, backend
from onnxtrain.experimental import export_gradient_graph
from support import assert_gradients_match, classifier, normal, one_node, parse


def gradient_graph(model, outputs, inputs, loss="", **options):
    builder = GradientGraphBuilder(model.SerializeToString(), outputs, inputs, loss, **options)
    builder.build()
    graph = onnx.load_from_string(builder.get_model())
    onnx.checker.check_model(graph, full_check=True)
    assert {node.domain for node in graph.graph.node} == {""}
    return graph


def runner(graph):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(graph.SerializeToString(), options)
    names = [port.name for port in session.get_outputs()]
    return lambda **feed: dict(zip(names, session.run(None, feed), strict=True))


def with_cross_entropy(model):
    model.graph.node.append(
        onnx.helper.make_node("SoftmaxCrossEntropyLoss", ["logits", "labels"], ["loss"])
    )
    labels = onnx.helper.make_tensor_value_info("labels", onnx.TensorProto.INT64, ["rows"])
    model.graph.input.append(labels)
    return model


@pytest.mark.parametrize(
    ("name", "opset"),
    [*((name, 17) for name in MODELS), ("cnn", 12), ("transformer", 14), ("transformer", 20)],
)
def test_whole_models_at_several_sizes(name, opset, tmp_path):
    module, path, make_batch = exported(name, tmp_path, opset_version=opset)
    names = [name for name, _ in module.named_parameters()]
    run = runner(gradient_graph(with_cross_entropy(onnx.load(path)), ["loss"], names, "loss"))
    trainer = onnxtrain.Trainer(path)
    for size in [(3, 5), (6, 10), (1, 7)]:
        x, labels = make_batch(*size)
        results = run(x=x.numpy(), labels=labels.numpy())
        gradients = {name: results[f"{name}_grad"] for name in names}
        assert_gradients_match(gradients, module, cross_entropy, (x, labels))
        for name, ours in trainer.gradients(x, labels).items():
            np.testing.assert_allclose(gradients[name], ours, rtol=1e-4, atol=1e-5)


def test_gradients_for_scalar_inputs():
    model = parse("net (float a, float b) => (float y) { s = Add(a, b) y = Mul(s, a) }")
    run = runner(gradient_graph(model, {"y"}, {"a", "b"}, "y"))
    assert run(a=np.array(2, np.float32), b=np.array(5, np.float32)) == {
        "y": 14,
        "a_grad": 9,
        "b_grad": 2,
    }


def test_gradient_of_scores_for_the_image(tmp_path):
    module, path, make_batch = exported("cnn", tmp_path)
    x, weights = make_batch(3, 6)[0].requires_grad_(), torch.randn(3, 3)
    module(x).backward(weights)
    run = runner(gradient_graph(onnx.load(path), ["logits"], ["x"]))
    ours = run(x=x.detach().numpy(), logits_grad=weights.numpy())["x_grad"]
    np.testing.assert_allclose(ours, x.grad, rtol=1e-4, atol=1e-6)


def test_the_forward_nodes_stay_and_dropout_shares_its_mask():
    model = parse(
        """net (float[n] x) => (float[n] y) <float rate = {0.25}, bool on = {1}> {
            d = Dropout(x, rate, on)
            y = Mul(d, d)
        }"""
    )
    graph = gradient_graph(model, ["y"], ["x"], "y")
    assert [node.output[0] for node in graph.graph.node[:2]] == ["d", "y"]
    results = runner(graph)(x=np.ones(400, np.float32))
    assert 50 < np.sum(results["y"] == 0) < 150
    np.testing.assert_allclose(results["x_grad"], 2 * results["y"], rtol=1e-6)


def test_a_random_draw_is_not_repeated():
    model = parse("""net (float[n] x) => (float[n] y) { u = RandomUniformLike(x) y = Mul(u, x) }""")
    results = runner(gradient_graph(model, ["y"], ["x"], "y"))(x=np.ones(9, np.float32))
    np.testing.assert_array_equal(results["x_grad"], results["y"])


def test_float16():
    model = parse("net (float16[n] x) => (float16[n] y) { t = Tanh(x) y = Mul(t, x) }")
    x = normal(9).astype(np.float16)
    gradient = runner(gradient_graph(model, ["y"], ["x"], "y"))(x=x)["x_grad"]
    assert gradient.dtype == np.float16
    np.testing.assert_allclose(gradient, np.tanh(x) + x / np.cosh(x) ** 2, rtol=4 * 2**-10)


def test_stop_gradient():
    model = parse("net (float[n] x) => (float[n] y) { e = Exp(x) y = Mul(e, x) }")
    graph = gradient_graph(model, ["y"], ["x"], "y", stop_gradient=["e"])
    np.testing.assert_allclose(runner(graph)(x=normal(4))["x_grad"], np.exp(normal(4)), rtol=1e-6)
    assert {p.key: p.value for p in graph.metadata_props} == {"onnxtrain.stop_gradient": "e"}


def test_a_size_that_the_backward_pass_does_not_cover_fails_by_name():
    model = parse(
        """net (float[n] x) => (float[m] y) <int64[1] first = {0}, int64[1] last = {4}> {
            y = Slice(x, first, last)
        }"""
    )
    run = runner(gradient_graph(model, ["y"], ["x"], "y"))
    assert run(x=normal(6))["x_grad"].tolist() == [1, 1, 1, 1, 0, 0]
    with pytest.raises(Exception, match="requires 3 < n"):
        run(x=normal(3))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "s = SplitToSequence(x) y = ConcatFromSequence<axis = 0>(s)",
            "SplitToSequence.*one size of n",
        ),
        ("i = NonZero(x) y = Gather(x, i)", "NonZero.*depends on the values"),
        ("y = Det(x)", "Det.*cannot be written"),
        ("y = custom.Mystery(x)", "not supported: custom.Mystery"),
        ("x_grad = Exp(x) y = Exp(x_grad)", "already has a 'x_grad'"),
    ],
)
def test_what_cannot_be_written_is_refused(body, message):
    model = parse(f"net (float[n, 2, 2] x) => (float[n] y) {{ {body} }}")
    with pytest.raises(onnxtrain.Error, match=message):
        gradient_graph(model, ["y"], ["x"], "y")


@pytest.mark.parametrize(
    ("outputs", "inputs", "stops", "message"),
    [
        (["absent"], ["x"], [], "outputs names 'absent'"),
        (["logits"], ["absent"], [], "gradients names 'absent'"),
        (["logits"], ["x"], ["absent"], "stop_gradient names 'absent'"),
        (["logits"], ["c"], [], "'c' is computed"),
        (["logits"], ["on"], [], "only floats"),
        (["logits"], [], [], "at least one"),
    ],
)
def test_bad_names(outputs, inputs, stops, message):
    with pytest.raises(onnxtrain.Error, match=message):
        gradient_graph(classifier(), outputs, inputs, stop_gradient=stops)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_export_gradient_graph(tmp_path):
    module = cnn()
    module[0][0].weight.requires_grad_(False)
    path = tmp_path / "gradients.onnx"
    export_gradient_graph(module, cross_entropy, images(2, 6), torch.tensor([0, 1]), path)
    assert not module[0][1].running_mean.any()
    graph = onnx.load(path)
    onnx.checker.check_model(graph, full_check=True)
    parameters = {name: p.detach().numpy() for name, p in module.named_parameters()}
    assert [port.name for port in graph.graph.input] == ["input", "labels", *parameters]
    x, labels = images(5, 6), torch.tensor([0, 1, 2, 1, 0])
    results = runner(graph)(input=x.numpy(), labels=labels.numpy(), **parameters)
    assert list(results)[:2] == ["output", "loss"]
    gradients = {name.removesuffix("_grad"): results[name] for name in list(results)[2:]}
    assert_gradients_match(gradients, module, cross_entropy, (x, labels))


def test_get_optimized_model():
    model = parse(
        """net (float[n] x) => (float[n] y) { unused = Exp(x) y = custom.Twice(x) }
        <domain: "custom", opset_import: ["" : 13]> Twice (a) => (b) { b = Add(a, a) }""",
        opset=13,
    )
    ready = onnx.load_from_string(onnxtrain.get_optimized_model(model.SerializeToString(), {"x"}))
    assert [node.op_type for node in ready.graph.node] == ["Add"]
    assert ready.opset_import[0].version == 16
    np.testing.assert_array_equal(runner(ready)(x=normal(3))["y"], 2 * normal(3))


def ints(*numbers):
    return np.array(numbers, np.int64)


X, IMAGE, SHARES = normal(3, 4, 5), normal(2, 4, 7, 6), abs(normal(3, 4, 5)) % 0.9 + 0.05
UNARY = """Abs Acos Asin Asinh Atan Atanh Celu Cos Cosh Elu Erf Exp Gelu HardSigmoid HardSwish
    LeakyRelu Log LogSoftmax Mish Reciprocal Round Selu Sigmoid Sin Sinh Softmax Softplus Softsign
    Sqrt Tan Tanh Trilu ReduceL1 ReduceL2 ReduceLogSumExp ReduceMax ReduceMin ReduceMean
    ReduceSumSquare LpNormalization GlobalMaxPool"""
WINDOW = {"strides": [2, 3], "pads": [1, 0, 2, 1]}
SEQUENCE = normal(4, 2, 3)
NODES = [
    *((op, [SHARES if op[0] in "AL" or op == "Sqrt" else X], {}) for op in UNARY.split()),
    *((op, [SHARES, normal(4, 1)], {}) for op in ["Div", "Pow", "Max", "Min", "PRelu", "Mean"]),
    ("Mod", [X, SHARES], {"fmod": 1}),
    ("Clip", [X, np.float32(0), np.float32(0.6)], {}),
    ("ReduceProd", [X, ints(1)], {}),
    ("ReduceSum", [normal(2, 0, 3), ints(1)], {}),
    ("Einsum", [X, normal(3, 5, 2)], {"equation": "bij,bjk->ik"}),
    ("CumSum", [X, np.int64(1)], {"reverse": 1, "exclusive": 1}),
    ("Conv", [IMAGE, normal(6, 2, 3, 2), normal(6)], {"group": 2, "dilations": [2, 1], **WINDOW}),
    (
        "Conv",
        [IMAGE, normal(8, 1, 3, 3)],
        {"group": 4, "auto_pad": "SAME_UPPER", "strides": [2, 2]},
    ),
    ("Conv", [X, normal(2, 4, 2)], {"strides": [2]}),
    ("ConvTranspose", [IMAGE, normal(4, 3, 3, 3)], {"output_padding": [1, 2], **WINDOW}),
    ("MaxPool", [IMAGE], {"kernel_shape": [3, 3], "ceil_mode": 1, "strides": [3, 2]}),
    ("AveragePool", [IMAGE], {"kernel_shape": [3, 2], **WINDOW}),
    ("LpPool", [IMAGE], {"kernel_shape": [2, 2]}),
    ("LRN", [IMAGE], {"size": 3, "alpha": 0.5}),
    ("InstanceNormalization", [IMAGE, normal(4), normal(4, seed=1)], {}),
    ("LayerNormalization", [X, normal(4, 5)], {"axis": 1}),
    ("Resize", [IMAGE, None, None, ints(2, 4, 9, 11)], {"mode": "cubic"}),
    ("Resize", [IMAGE, None, None, ints(2, 4, 14, 12)], {}),
    ("GridSample", [IMAGE, normal(2, 3, 3, 2) / 2], {}),
    ("DepthToSpace", [IMAGE], {"blocksize": 2}),
    ("Pad", [X, ints(0, 1, 2, 0, 2, 1)], {"mode": "reflect"}),
    ("Pad", [X, ints(0, -1, 2, 1, 2, 1)], {}),
    ("Slice", [X, ints(3, 0), ints(-9, 5), ints(1, 2), ints(-2, 3)], {}),
    ("Tile", [X, ints(2, 1, 3)], {}),
    ("Concat", [X, SHARES], {"axis": 1}),
    ("Gather", [X, ints(1, -1, 1)], {"axis": 1}),
    ("GatherElements", [X, np.ones((3, 2, 5), np.int64)], {"axis": 1}),
    ("GatherND", [X, ints([0, 1], [2, 3], [0, 1])], {}),
    ("ScatterND", [X, ints([0, 1], [2, 3]), normal(2, 5)], {}),
    ("ScatterND", [X, ints([0, 1], [2, 3]), normal(2, 5)], {"reduction": "mul"}),
    ("Where", [X > 0, X, normal(5)], {}),
    ("TopK", [X, ints(2)], {"axis": 1, "outputs": ["y", "indices"]}),
    ("SoftmaxCrossEntropyLoss", [X, np.argmax(X, 1) - 1, abs(normal(4))], {"ignore_index": -1}),
    ("RNN", [SEQUENCE, normal(1, 2, 3), normal(1, 2, 2)], {"hidden_size": 2}),
    ("GRU", [SEQUENCE, normal(1, 6, 3), normal(1, 6, 2), normal(1, 12)], {"hidden_size": 2}),
    (
        "LSTM",
        [SEQUENCE, normal(2, 8, 3), normal(2, 8, 2)],
        {"hidden_size": 2, "direction": "bidirectional"},
    ),
]


@pytest.mark.parametrize(("op", "inputs", "attributes"), NODES, ids=[node[0] for node in NODES])
def test_single_ops_give_the_engines_gradients(op, inputs, attributes):
    model, given = one_node(op, inputs, **attributes)
    del model.graph.output[1:]
    engine = backend.prepare(model)
    weights = normal(*engine.run(given)[0].shape, seed=3)
    expected = dict(zip(given, engine.gradients(given, [weights]), strict=True))
    floats = {name: np.array(x) for name, x in given.items() if x.dtype == np.float32}
    for name in given.keys() - floats.keys():
        model.graph.initializer.append(onnx.numpy_helper.from_array(given[name], name))
    results = runner(gradient_graph(model, ["y"], floats))(**floats, y_grad=np.array(weights))
    for name in floats:
        np.testing.assert_allclose(results[f"{name}_grad"], expected[name], rtol=1e-4, atol=2e-5)
