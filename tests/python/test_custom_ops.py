"""Kernels from Python and from C, gradient definitions and stopped edges."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import onnxtrain
from onnxtrain import Error, TensorType, Trainer, backend, custom_ops
from support import normal, parse, state_of

ROOT = Path(__file__).parents[2]
W = normal(4, 3)
SIN_GRADIENT = [("Cos", ["I(0)"], ["slope"]), ("Mul", ["GO(0)", "slope"], ["GI(0)"])]
STRAIGHT_THROUGH = [("Identity", ["GO(0)"], ["GI(0)"])]


@pytest.fixture(autouse=True)
def _forget_registrations():
    yield
    for key in ("custom::Op", "custom::Back", "custom::RowEnergy", "::Round", "::Mul", "::Relu"):
        onnxtrain.unregister_custom_op(key)


def layer(nodes="y = custom.Op(h)", batch="batch", width=3, **more):
    head = f"net (float[{batch}, 4] x) => (float[{batch}, {width}] y)"
    return parse(f"{head} {{ h = MatMul(x, w)\n {nodes} }}", w=W, **more)


def assert_trains_as(trainer, function, rows=(5, 2), width=3):
    for count in rows:
        x, target = normal(count, 4), normal(count, width, seed=1)
        w = torch.tensor(W, dtype=torch.float64, requires_grad=True)
        loss = ((function(torch.tensor(x).double() @ w) - torch.tensor(target)) ** 2).mean()
        loss.backward()
        assert trainer.eval_step(x, target) == pytest.approx(loss.item(), rel=1e-5)
        np.testing.assert_allclose(trainer.gradients(x, target)["w"], w.grad, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("batch", ["batch", 1, 2])
def test_a_python_kernel_trains_with_its_gradient(batch):
    onnxtrain.register_custom_op("custom::Op", np.sin)
    onnxtrain.register_gradient_definition("custom::Op", SIN_GRADIENT)
    assert_trains_as(Trainer(layer(batch=batch), "mse"), torch.sin)


def test_a_gradient_may_call_a_kernel_and_take_the_nodes_attributes():
    onnxtrain.register_custom_op("custom::Op", lambda x, rate: np.exp(rate * x))
    onnxtrain.register_custom_op("custom::Back", lambda g, y, by: g * y * by)

    @custom_ops.register_gradient("custom", "Op")
    def _():
        by = {"by": {"value": "rate", "dtype": "attribute"}}
        return [(("Back", "custom"), ["GO(0)", "O(0)"], ["GI(0)"], by)]

    # Two nodes that differ only in an attribute must not be shared.
    nodes = "a = custom.Op<rate = 0.5>(h)\n b = custom.Op<rate = -0.25>(h)\n y = Sub(a, b)"
    assert_trains_as(Trainer(layer(nodes), "mse"), lambda h: (h / 2).exp() - (-h / 4).exp())


def test_the_long_form_of_a_definition_and_typed_constants():
    def attribute(name, value, dtype, is_tensor):
        return [custom_ops.GradientNodeAttributeDefinition(name, value, dtype, is_tensor)]

    node = custom_ops.GradientNodeDefinition
    onnxtrain.register_custom_op("custom::Op", lambda x: x * [1, 2, 3])
    onnxtrain.register_gradient_definition(
        "custom::Op",
        [
            node("Constant", "", [], ["a"], attribute("value", "[2, 4, 6]", "int", True)),
            node("Constant", "", [], ["b"], attribute("value", "0.5", "IElemType(0)", True)),
            node("Cast", "", ["a"], ["c"], attribute("to", '"OElemType(0)"', "int", False)),
            node("Mul", "", ["b", "c"], ["slope"]),
            node("Mul", "", ["GO(0)", "slope"], ["GI(0)"]),
        ],
    )
    assert_trains_as(Trainer(layer(), "mse"), lambda h: h * torch.tensor([1, 2, 3]))


def test_a_kernel_gets_attributes_absent_inputs_and_arrays_of_its_own():
    seen = []

    def kernel(x, absent, k, **attributes):
        seen.append((absent, attributes))
        x += k
        return x, x.argmax(1)

    def types(x, absent, k, **attributes):
        seen.append((absent, attributes))
        return [x, TensorType(np.int64, x.shape[:1])]

    onnxtrain.register_custom_op("custom::Op", kernel, types)
    model = parse(
        """net (float[2, 3] x) => (float[2, 3] y, int64[2] top, float[2, 3] z) <float k = {2}> {
            y, top = custom.Op<n = 3, s = "a", ns = [1, 2], fs = [0.5], ss = ["b"],
                               t = int32 {7}>(x, , k)
            z = Sub(y, x)
        }"""
    )
    x = normal(2, 3)
    y, top, z = backend.prepare(model).run([x.copy()])
    np.testing.assert_array_equal(y, x + 2)
    np.testing.assert_array_equal(top, x.argmax(1))
    np.testing.assert_allclose(z, 2, rtol=1e-6)
    assert seen == 2 * [(None, {"n": 3, "s": "a", "ns": [1, 2], "fs": [0.5], "ss": ["b"], "t": 7})]


@pytest.mark.parametrize(("rows", "traces"), [(lambda n: 2 * n, 1), (lambda n: 2 * int(n), 3)])
def test_a_rule_keeps_named_axes_unless_it_reads_them(rows, traces):
    calls = []

    def types(x):
        calls.append(x)
        return TensorType(x.dtype, [rows(x.shape[0]), x.shape[1]])

    onnxtrain.register_custom_op("custom::Op", lambda x: np.concatenate([x, -x]), types)
    nodes = "both = custom.Op(h)\n a, b = Split<axis = 0>(both)\n y = Sub(a, b)"
    trainer = Trainer(layer(nodes), "mse")
    for count in (3, 4, 7):
        x = normal(count, 4)
        assert trainer.eval_step(x, 2 * x @ W) < 1e-10
    assert len(calls) == traces


def test_an_unused_output_has_a_zero_gradient_and_a_broadcast_input_a_summed_one():
    onnxtrain.register_custom_op("custom::Op", lambda x, b: (x + b, x - b))
    nodes = [("Add", ["GO(0)", "GO(1)"], ["GI(0)"]), ("Sub", ["GO(0)", "GO(1)"], ["GI(1)"])]
    onnxtrain.register_gradient_definition("custom::Op", nodes)
    ours = Trainer(layer("unused, y = custom.Op(h, b)", b=normal(3)), "mse", trainable=["w", "b"])
    plain = Trainer(layer("y = Sub(h, b)", b=normal(3)), "mse", trainable=["w", "b"])
    batch = normal(5, 4), normal(5, 3)
    for name in ("w", "b"):
        np.testing.assert_allclose(
            ours.gradients(*batch)[name], plain.gradients(*batch)[name], 1e-5
        )


@pytest.mark.parametrize("batch", ["batch", 2])
def test_a_definition_replaces_the_gradient_of_a_standard_op(batch):
    onnxtrain.register_gradient_definition("::Round", STRAIGHT_THROUGH)
    trainer = Trainer(layer("y = Round(h)", batch), "mse")
    assert_trains_as(trainer, lambda h: h + (h.round() - h).detach())


def test_stopped_edges_apply_to_a_standard_op_but_not_inside_another():
    onnxtrain.register_custom_stop_gradient_edges("::Mul", [1])
    assert_trains_as(Trainer(layer("y = Mul(h, h)"), "mse"), lambda h: h * h.detach())
    model = layer("y = Mish(h)")
    model.opset_import[0].version = 18
    assert_trains_as(Trainer(model, "mse"), torch.nn.functional.mish)


@pytest.mark.parametrize("remedy", ["edges", "stop_gradient"])
def test_an_op_without_a_gradient_names_the_node_and_the_remedy(remedy):
    onnxtrain.register_custom_op("custom::Op", np.sin)
    model = layer("g = Neg(h)\n s = custom.Op(g)\n y = Add(s, h)")
    with pytest.raises(Error, match=r"node that makes 's'.*register_gradient_definition"):
        Trainer(model, "mse").train_step(normal(2, 4), normal(2, 3))
    if remedy == "edges":
        onnxtrain.register_custom_stop_gradient_edges("custom::Op", [0])
    trainer = Trainer(model, "mse", stop_gradient=[] if remedy == "edges" else "g")
    assert_trains_as(trainer, lambda h: h - h.sin().detach())


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (lambda x: 1 / 0, Error, r"makes 'y'.*ZeroDivisionError.*test_custom_ops.py, line"),
        (lambda x: x[:, :2], Error, r"returned float32\[2, 2\].*should be float32\[2, 3\]"),
        (lambda x: None, Error, "returned object"),
        (lambda x: (x, x), Error, "returned 2 arrays for 1 outputs"),
        (lambda x: sys.exit(3), SystemExit, "3"),
    ],
)
def test_a_kernel_that_fails_changes_nothing(fault, error, message):
    kernels = [np.sin]
    onnxtrain.register_custom_op("custom::Op", lambda x: kernels[-1](x))
    onnxtrain.register_gradient_definition("custom::Op", SIN_GRADIENT)
    trainer, batch = Trainer(layer(), "mse"), (normal(2, 4), normal(2, 3))
    first = trainer.train_step(*batch)
    before = state_of(trainer)
    kernels.append(fault)
    with pytest.raises(error, match=message):
        trainer.train_step(*batch)
    assert state_of(trainer) == before
    kernels.pop()
    assert trainer.train_step(*batch) < first


@pytest.mark.parametrize(
    ("types", "message"),
    [
        (lambda x: x.shape, "not a TensorType"),
        (lambda x: [], "has 1 outputs, but its output_types gives 0"),
        (lambda x: TensorType(np.complex64, x.shape), "gives complex64"),
        (lambda x: TensorType(x.dtype, [x.shape[0] - 9]), "negative size"),
        (lambda x: TensorType(x.dtype, [x.shape[0] // 0]), "divided by zero"),
    ],
)
def test_a_bad_rule_is_refused(types, message):
    onnxtrain.register_custom_op("custom::Op", np.sin, types)
    with pytest.raises(Error, match=f"makes 'y'.*{message}"):
        Trainer(layer(), "mse").eval_step(normal(2, 4), normal(2, 3))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([("Neg", ["g"], ["GI(0)"])], "node 0 .* reads 'g'"),
        ([("Neg", ["GO(0)"], ["g"])], "computes no gradient"),
        ([("Neg", ["GO(0)"])], r"Write \(op, inputs, outputs\)"),
        (2 * STRAIGHT_THROUGH, "node 1 .* has a value already"),
        ([("Elu", ["GO(0)"], ["GI(0)"], {"alpha": {"value": 1, "dtype": "real"}})], "dtype 'real'"),
        (
            [("Elu", ["GO(0)"], ["GI(0)"], {"alpha": {"value": "x", "dtype": "float"}})],
            "not of dtype",
        ),
        ([("RandomNormalLike", ["GO(0)"], ["GI(0)"])], "draws random numbers"),
        ([("Neg", ["GO(0)"], ["GI(1)"])], r"makes 'y'.*does not compute GI\(0\)"),
        ([("Neg", ["I(1)"], ["GI(0)"])], r"reads I\(1\), which the node does not have"),
        ([("Nope", ["GO(0)"], ["GI(0)"])], "not supported: Nope"),
        ([("Transpose", ["GO(0)"], ["GI(0)"])], r"makes GI\(0\) float32\[3, batch=2\]"),
    ],
)
def test_a_bad_definition_is_refused(nodes, message):
    def train():
        onnxtrain.register_gradient_definition("custom::Op", nodes)
        Trainer(layer(), "mse").train_step(normal(2, 4), normal(2, 3))

    onnxtrain.register_custom_op("custom::Op", np.sin)
    with pytest.raises(Error, match=message):
        train()


def test_a_bad_registration_is_refused():
    with pytest.raises(Error, match="Write 'domain::OpType'"):
        onnxtrain.register_custom_op("Op", np.sin)
    with pytest.raises(Error, match="has the op '::Relu' already"):
        onnxtrain.register_custom_op("::Relu", np.sin)
    with pytest.raises(Error, match="no input -1"):
        onnxtrain.register_custom_stop_gradient_edges("::Relu", [-1])
    with pytest.raises(Error, match=r"custom\.Op at 'y'.*register them as custom ops"):
        Trainer(layer(), "mse")


def test_the_interpreter_exits_quietly_with_a_kernel_in_use(tmp_path):
    onnx.save(layer(), tmp_path / "model.onnx")
    script = f"""
import atexit, numpy as np, onnxtrain
kept = []
onnxtrain.register_custom_op("custom::Op", lambda x: np.sin(x), lambda x: kept.append(x) or x)
onnxtrain.register_gradient_definition("custom::Op", {SIN_GRADIENT})
trainer = onnxtrain.Trainer("model.onnx", "mse")
atexit.register(lambda: print(trainer.train_step(np.zeros((2, 4)), np.ones((2, 3)))))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"1.0\n", b"")


def compiled(source, folder):
    compiler = os.environ.get("CC") or shutil.which("cc") or pytest.skip("needs a C compiler")
    library = folder / "libops.so"
    command = [compiler, "-shared", "-fPIC", f"-I{ROOT / 'include'}", "-xc", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    return library


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return compiled((ROOT / "examples/custom_ops.c").read_text(), tmp_path_factory.mktemp("ops"))


def test_a_c_library_gives_a_kernel_a_shape_and_a_gradient(library):
    onnxtrain.SessionOptions().register_custom_ops_library(library)
    trainer = Trainer(layer("y = custom.RowEnergy<scale = 0.25>(h)", width=1), "mse")
    assert_trains_as(trainer, lambda h: (h * h).sum(1, keepdim=True) / 4, rows=(5, 2, 9), width=1)
    assert trainer.compilations == 2
    with pytest.raises(
        Error, match=r"makes 'y'.*its library reports: it needs the float attribute"
    ):
        Trainer(layer("y = custom.RowEnergy(h)", width=1), "mse").eval_step(W.T, W.T[:, :1])


def test_the_command_loads_a_library(library, tmp_path):
    onnx.save(layer("y = custom.RowEnergy<scale = 0.25>(h)", width=1), tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", x=normal(8, 4), target=np.zeros((8, 1), np.float32))
    command = "onnxtrain fit model.onnx data.npz -o out.onnx --loss mse -q --custom-op-library"
    subprocess.run([*command.split(), library], cwd=tmp_path, check=True)
    trained = onnx.numpy_helper.to_array(onnx.load(tmp_path / "out.onnx").graph.initializer[0])
    assert np.sum((normal(8, 4) @ trained) ** 2) < np.sum((normal(8, 4) @ W) ** 2)


TABLE = """#include <onnxtrain/onnxtrain_c.h>
static const char* compute(const OnnxtrainCall* call) { return 0; }
static const OnnxtrainCustomOp ops[] = {{"custom::Op", compute}, {"::Relu", compute}};
static const OnnxtrainCustomOps table = {VERSION, 2, ops};
const OnnxtrainCustomOps* onnxtrain_custom_ops(void) { return &table; }"""


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("void* RegisterCustomOps(void* a, void* b) { return 0; }", "OrtApi.*Add a function"),
        ("int other;", "has no function onnxtrain_custom_ops"),
        (TABLE.replace("VERSION", "99"), "version 99"),
        (TABLE.replace("VERSION", "1"), "has the op '::Relu' already"),
        (None, "No such file"),
    ],
    ids=["ort", "plain", "newer", "clash", "missing"],
)
def test_a_library_that_does_not_fit_registers_nothing(source, message, tmp_path):
    path = compiled(source, tmp_path) if source else tmp_path / "libops.so"
    with pytest.raises(Error, match=f"libops.so' cannot be loaded: .*{message}"):
        onnxtrain.register_custom_ops_library(path)
    with pytest.raises(Error, match="not supported"):
        Trainer(layer(), "mse")


@pytest.mark.parametrize("kind", ["standard", "custom", "function"])
def test_a_gradient_graph_follows_the_definition(kind):
    onnxtrain.register_custom_op("custom::Back", lambda x, absent, by: by * np.cos(x))
    by = {"by": {"value": 1, "dtype": "float"}}
    slope = (("Back", "custom"), ["I(0)", ""], ["slope"], by)
    nodes = [slope, SIN_GRADIENT[1]] if kind == "custom" else SIN_GRADIENT
    onnxtrain.register_gradient_definition("custom::Op", nodes)
    model = layer()
    if kind == "function":
        text = '<domain: "custom", opset_import: ["" : 17]> Op (a) => (b) { b = Round(a) }'
        model.functions.append(onnx.parser.parse_function(text))
    else:
        onnxtrain.register_custom_op("custom::Op", np.sin)
    builder = onnxtrain.GradientGraphBuilder(model.SerializeToString(), {"y"}, {"w"}, "y")
    builder.build()
    x = normal(5, 4)
    gradient = backend.prepare(onnx.load_from_string(builder.get_model())).run([x])[-1]
    np.testing.assert_allclose(gradient, x.T @ np.cos(x @ W), atol=1e-5)
