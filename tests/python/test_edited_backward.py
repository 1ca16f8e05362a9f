"""A backward pass that was edited by hand is refused, and no other is."""

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import onnxtrain
from onnxtrain import api
from onnxtrain.artifacts import LossType, generate_artifacts
from support import normal, parse
from test_against_ort import prepare, pytestmark, run  # noqa: F401

RESIDUAL = """g (float[n, 4] x) => (float[n, 4] y) {
    a = MatMul(x, w1)  t = Tanh(a)  b = MatMul(t, w2)  s = Add(a, b)  y = MatMul(s, w3)
}"""
# The optimizer of .ort files folds the first term's gradient, but keeps the seed for the second.
TWO_TERMS = """g (float[n, 4] x) => (float loss) <float half = {0.5}> {
    a = MatMul(x, w1)  first = ReduceMean<keepdims = 0>(a)  scaled = Mul(first, half)
    second = ReduceMean<keepdims = 0>(w2)  third = ReduceMean<keepdims = 0>(w3)
    product = Mul(second, third)  loss = Div(scaled, product)
}"""
WEIGHTS = {f"w{i}": normal(4, 4, seed=i) for i in (1, 2, 3)}


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    """A folder of sets, each named after its model and its writer."""
    root = tmp_path_factory.mktemp("sets")
    jobs = {"transformer": prepare("transformer", root)[0]}
    for name, graph, loss in [("residual", RESIDUAL, "MSELoss"), ("terms", TWO_TERMS, None)]:
        model = parse(graph, opset=15, **WEIGHTS)
        del model.opset_import[1:]
        onnx.save(model, root / f"{name}.onnx")
        lists = {"trained": list(WEIGHTS), "frozen": []}
        jobs[name] = {"model": root / f"{name}.onnx", "loss": loss, **lists}
    for side, options in [("ours", {}), ("ort", {"ort_format": True})]:
        each = [{**job, **options, "folder": root / f"{name}-{side}"} for name, job in jobs.items()]
        assert run(side, *each) == [None] * len(jobs)
    return root


def open_edited(folder, edit):
    model = onnx.load(folder / "training_model.onnx")
    edit(model.graph)
    return api.Module(model, api.CheckpointState.load_checkpoint(folder / "checkpoint"))


def maker(graph, name):
    return next(node for node in graph.node if name in node.output)


def add_constant(graph, value):
    graph.initializer.append(onnx.numpy_helper.from_array(np.float32(value), "constant"))
    return "constant"


def reroute(graph, name, replacement):
    for node in graph.node:
        node.input[:] = [replacement if read == name else read for read in node.input]


def keep_term(index):
    def edit(graph):
        total = maker(graph, "a_grad")
        total.input[:] = [total.input[index]]

    return edit


def replace(name, other=None):
    return lambda graph: reroute(graph, name, other or add_constant(graph, np.zeros((4, 4))))


def scale_after(name, factor=0.5):
    def edit(graph):
        reroute(graph, name, "scaled")
        graph.node.append(make_node("Mul", [name, add_constant(graph, factor)], ["scaled"]))

    return edit


def reverse_before(name):
    def edit(graph):
        node = maker(graph, name)
        node.output[list(node.output).index(name)] = "raw"
        graph.node.append(make_node("Neg", ["raw"], [name], "reversal"))

    return edit


def scale_seed(graph):
    seed = next(t for t in graph.initializer if t.name == f"{graph.output[0].name}_grad")
    seed.CopyFrom(onnx.numpy_helper.from_array(np.float32(128), seed.name))


def skip_layer(graph):
    node = next(node for node in graph.node if node.op_type == "TanhGrad")
    node.input[0] = node.input[1]


CUT, INSERTED = "does not come from there.*stop_gradient=", "was put into.*Parameter.grad"
EDITS = {
    "one branch": ("residual-ort", keep_term(0), CUT),
    "the other branch": ("residual-ort", keep_term(1), CUT),
    "zeroed": ("residual-ort", replace("w2_grad"), CUT),
    "zeroed in ours": ("residual-ours", replace("w2_grad"), CUT),
    "zeroed inside": ("residual-ort", replace("t_grad"), CUT),
    "replaced": ("residual-ort", replace("w2_grad", "w3_grad"), CUT),
    "scaled": ("residual-ort", scale_after("w1_grad"), INSERTED),
    "scaled in ours": ("residual-ours", scale_after("w1_grad"), INSERTED),
    "scaled inside": ("residual-ort", scale_after("t_grad"), INSERTED),
    "reversed": ("residual-ort", reverse_before("b_grad"), INSERTED),
    "seed": ("transformer-ort", scale_seed, "Scale the loss"),
    "seed in ours": ("transformer-ours", scale_seed, "Scale the loss"),
    "disconnected": ("transformer-ort", skip_layer, CUT),
}


@pytest.mark.parametrize(("name", "edit", "message"), EDITS.values(), ids=EDITS)
def test_an_edit_is_refused(name, edit, message, sets):
    with pytest.raises(onnxtrain.Error, match=f"changed by hand.*{message}"):
        open_edited(sets / name, edit)


def test_stop_gradient_makes_a_cut_file_train(sets):
    state = api.CheckpointState.load_checkpoint(sets / "residual-ort" / "checkpoint")
    model = onnx.load(sets / "residual-ort" / "training_model.onnx")
    scale_after("b_grad", 0)(model.graph)
    api.Module(model, state, stop_gradient=["b"])(normal(3, 4), normal(3, 4, seed=1))
    assert [name for name, parameter in state.parameters if parameter.grad.any()] == ["w1", "w3"]


@pytest.mark.parametrize("kind", ["ort/training_model.onnx", "ort/training_model.ort", "ours"])
@pytest.mark.parametrize("name", ["residual", "terms", "transformer"])
def test_an_unedited_file_is_accepted(name, kind, sets):
    path = sets / f"{name}-{kind}"
    path = path / "training_model.onnx" if path.is_dir() else path
    state = api.CheckpointState.load_checkpoint(path.with_name("checkpoint"))
    assert api.Module(path, state).get_parameters_size() > 0


def test_a_parameter_that_only_tracing_finds_unused_is_accepted(tmp_path):
    graph = """g (float[n, 4] x) => (float[n, 4] y) <bool first = {1}> {
        a = MatMul(x, w1)  b = MatMul(x, w2)  c = Where(first, a, b)  y = MatMul(c, w3)
    }"""
    with pytest.warns(UserWarning, match="no gradient reaches 'w2'"):
        generate_artifacts(parse(graph, **WEIGHTS), WEIGHTS, None, LossType.L1Loss, None, tmp_path)
    state = api.CheckpointState.load_checkpoint(tmp_path / "checkpoint")
    api.Module(tmp_path / "training_model.onnx", state)(normal(3, 4), normal(3, 4, seed=1))
    assert [name for name, parameter in state.parameters if parameter.grad.any()] == ["w1", "w3"]
