"""The ops that the real ONNX Runtime Training leaves in its artifacts, and its losses."""

import itertools
from dataclasses import dataclass, field

import numpy as np
import onnx
import pytest

from support import normal, parse
from test_against_ort import assert_same_curve, pytestmark, run  # noqa: F401

STEPS, ROWS, WIDTH = 6, 6, 4
LAYER = f"""g (float[n, 5] x) => (float[n, {WIDTH}] y)
<float half = {{0.5}}, float one = {{1}}, float two = {{2}}, float three = {{3}},
 float tiny = {{0.00001}}, uint8 zero = {{128}}, int64[1] second = {{1}}> {{
    a = MatMul(x, w1)  %s  y = MatMul(b, w2)
}}"""
VECTOR = normal(WIDTH)


@dataclass
class Case:
    nodes: str  # From `a` to `b`.
    trained: dict = field(default_factory=dict)
    frozen: dict = field(default_factory=dict)
    constants: dict = field(default_factory=dict)
    loss: str | None = "CrossEntropyLoss"


def floats(**numbers):
    return {name: np.float32(number) for name, number in numbers.items()}


def recurrent(op, gates, states, outputs):
    """The rows are the steps of one sequence. ORT's gradient needs every input and output."""
    return Case(
        f"""s = Unsqueeze(a, second)
        all, {outputs} = {op}<hidden_size = {WIDTH}>(s, w, r, bias, , {states})
        b = Flatten(all)""",
        {"w": normal(1, gates * WIDTH, WIDTH), "r": normal(1, gates * WIDTH, WIDTH, seed=1)}
        | {"bias": normal(1, 2 * gates * WIDTH)},
        constants={"start": normal(1, 1, WIDTH)},
    )


RMS = "p = Pow({0}, two)  v = ReduceMean<axes = [-1]>(p)  e = Add(v, tiny)  s = Sqrt(e)"
RMS += "  d = Div({0}, s)"
OPS = {
    "Gelu": Case(
        "d = Div(a, root)  e = Erf(d)  s = Add(e, one)  m = Mul(a, s)  b = Mul(m, half)",
        constants=floats(root=2**0.5),
    ),
    "FastGelu": Case(
        """h = Mul(a, half)  p = Pow(a, three)  q = Mul(p, cubic)  s = Add(a, q)  u = Mul(s, slope)
        t = Tanh(u)  v = Add(t, one)  b = Mul(h, v)""",
        constants=floats(cubic=0.044715, slope=(2 / np.pi) ** 0.5),
    ),
    "QuickGelu": Case(
        "m = Mul(a, alpha)  s = Sigmoid(m)  b = Mul(a, s)", constants=floats(alpha=1.702)
    ),
    "BiasGelu": Case("b = com.microsoft.BiasGelu(a, bias)", {"bias": VECTOR}),
    "LayerNormalization": Case(
        f"""m = ReduceMean<axes = [-1]>(a)  c = Sub(a, m)  {RMS.format("c")}
        k = Mul(d, scale)  b = Add(k, shift)""",
        {"scale": VECTOR, "shift": -VECTOR},
    ),
    "SimplifiedLayerNormalization": Case(
        f"{RMS.format('a')}  b = Mul(d, scale)", {"scale": VECTOR}
    ),
    "BatchNormInternal": Case(
        "b = BatchNormalization<momentum = 0.7>(a, scale, shift, mean, var)",
        {"scale": VECTOR, "shift": -VECTOR},
        {"mean": VECTOR / 2, "var": VECTOR**2 + 1},
    ),
    "ConcatTraining": Case(
        "t = Tanh(a)  c = Concat<axis = 1>(a, t)  b = MatMul(c, w)", {"w": normal(2 * WIDTH, WIDTH)}
    ),
    "LSTMTraining": recurrent("LSTM", 4, "start, start", "last, cell"),
    "GRUTraining": recurrent("GRU", 3, "start", "last"),
    "FakeQuant": Case(
        "q = QuantizeLinear(a, step, zero)  b = DequantizeLinear(q, step, zero)",
        constants=floats(step=0.02),
    ),
}
LOSSES = {loss: Case("b = Tanh(a)", loss=loss) for loss in ("MSELoss", "L1Loss")}
LOSSES["BCEWithLogitsLoss"] = Case("b = Tanh(a)", loss="BCEWithLogitsLoss")
LOSSES["padded labels"] = Case("b = Tanh(a)")
OPS["SoftmaxCrossEntropyLossInternal"] = Case("b = Tanh(a)", loss=None)
OWN_LOSS = """g (float[n, 5] x, int64[n] labels) => (float loss) <int64 skipped = {2}> {
    a = MatMul(x, w1)  %s  y = MatMul(b, w2)
    loss, logs = com.microsoft.SoftmaxCrossEntropyLossInternal(y, labels, , skipped)
}"""
# ORT gives `m` no gradient, and so neither do we in its files.
SIZE = "v = ReduceMean<keepdims = 0>(a)  m = Abs(v)  "
DETACHED = {
    "Clip": Case(SIZE + "b = Clip(a, , m)"),
    "Pow": Case(SIZE + "s = Sigmoid(a)  b = Pow(s, m)"),
    "Pad": Case(
        SIZE + "p = Pad(a, pads, m)  b = MatMul(p, w)",
        {"w": normal(WIDTH + 1, WIDTH)},
        constants={"pads": np.array([0, 0, 0, 1])},
    ),
}
CASES = OPS | LOSSES | DETACHED


def prepare(name, folder):
    """Writes the model and its data, and gives what `generate` needs."""
    case = CASES[name]
    trained = {"w1": normal(5, WIDTH), "w2": normal(WIDTH, WIDTH), **case.trained}
    graph = (LAYER if case.loss else OWN_LOSS) % case.nodes
    model = parse(graph, opset=15, **trained, **case.frozen, **case.constants)
    del model.opset_import[-1]
    for index, node in enumerate(model.graph.node):
        node.name = f"node{index}"
    folder.mkdir()
    onnx.save(model, folder / "model.onnx")
    random = np.random.default_rng(0)
    labels = random.integers(-1 if name == "padded labels" else 0, WIDTH, (2, ROWS))
    classifies = case.loss in (None, "CrossEntropyLoss")
    target = labels if classifies else random.random((2, ROWS, WIDTH), np.float32)
    np.savez(folder / "data.npz", normal(2, ROWS, 5), target)
    lists = {"trained": list(trained), "frozen": list(case.frozen)}
    return {"model": folder / "model.onnx", "loss": case.loss, **lists}


SETS = [("ort", "onnx"), ("ort", "ort"), ("ours", "onnx")]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """The folder, and each curve by case, by who wrote the set, by format and by who trains it."""
    root = tmp_path_factory.mktemp("rewrites")
    generating = {name: prepare(name, root / name) for name in CASES}
    run("ours", *({**job, "folder": root / name / "ours"} for name, job in generating.items()))
    keys = [(name, *kind) for name in CASES for kind in SETS]
    training = [
        {"folder": root / name / writer, "data": root / name / "data.npz"}
        | {"steps": [0, STEPS], "suffix": suffix}
        for name, writer, suffix in keys
    ]
    by_ort = (
        {**job, "folder": root / name / "ort", "ort_format": True}
        for name, job in generating.items()
    )
    curves = {"ort": run("ort", *by_ort, *training)[len(CASES) :], "ours": run("ours", *training)}
    return root, {side: dict(zip(keys, curves[side], strict=True)) for side in curves}


@pytest.mark.parametrize("name", CASES)
def test_both_train_each_others_set_alike(name, results):
    root, curves = results
    written = onnx.load(root / name / "ort" / "training_model.onnx").graph.node
    assert name in LOSSES or name in {node.op_type for node in written}
    # For these, the sets that we write have other gradients than ORT's.
    kinds = SETS[:2] if name in DETACHED else SETS
    for side, kind in itertools.product(curves, kinds):
        assert_same_curve(curves[side][(name, *kind)], curves["ort"][(name, *SETS[0])])
