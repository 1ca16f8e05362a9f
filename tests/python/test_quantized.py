"""Quantized files: gradients pass through them, and their weights stay packed."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from onnxruntime.quantization import QuantFormat, QuantType
from torch.nn.functional import cross_entropy

import onnxtrain
from onnxtrain import api, artifacts, backend
from quantized_models import gradients_in_torch, network, quantize, quantize_weights
from support import normal, one_node, parse, run_in_onnxruntime
from test_written_artifacts import CROSS_ENTROPY, SGD, generate, needs_ort, train_in_ort

IMAGES, LABELS = normal(6, 3, 8, 8), np.arange(6) % 5
FLOAT_LAYERS = ["first_b", "first_w", "last_b", "last_w"]


def integers(dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max + 1, shape).astype(dtype)


def scales(*shape):
    return (0.02 + abs(normal(*shape)) / 50).astype(np.float32)


def assert_close(ours, theirs, tolerance=1e-5):
    assert ours.shape == theirs.shape
    assert np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(theirs)


def loss_in_onnxruntime(model, x, labels, **options):
    logits = run_in_onnxruntime(model, x, **options)
    return cross_entropy(torch.tensor(logits), torch.tensor(labels)).item()


def assert_matches_pytorch(model, reference=None):
    """Returns the names of what trains."""
    trainer = onnxtrain.Trainer(model)
    ours = trainer.gradients(IMAGES, LABELS)
    loss, theirs = gradients_in_torch(reference or model, list(ours), IMAGES, LABELS)
    assert trainer.eval_step(IMAGES, LABELS) == pytest.approx(loss, rel=1e-5)
    assert loss_in_onnxruntime(model, IMAGES, LABELS, optimize=False) == pytest.approx(loss, 1e-5)
    for name, gradient in ours.items():
        assert_close(gradient, theirs[name], 1e-4)
    return sorted(ours)


def assert_is_linear_map(model, matrix, bias=0):
    """The model is x @ matrix + bias, forward and backward."""
    x, weights = normal(2, 7, matrix.shape[0]), normal(2, 7, matrix.shape[1])
    prepared = backend.prepare(model)
    assert_close(prepared.run([x])[0], x @ matrix + bias)
    assert_close(prepared.gradients([x], [weights])[0], weights @ matrix.T)


def nbits_model(bits, depth, columns, block, zero_points, biased=False):
    blocks = -(-depth // block)
    given = {
        "w": integers(np.uint8, columns, blocks, block * bits // 8),
        "s": scales(columns * blocks),
    }
    if zero_points == "packed":
        given["z"] = integers(np.uint8, columns, -(-blocks * bits // 8))
    elif zero_points == "float":
        given["z"] = normal(columns, blocks) + 2 ** (bits - 1)
    if biased:
        given["bias"] = normal(columns)
    rest = ("z" if zero_points else '""') + (', "", bias' if biased else "")
    return parse(
        f"""net (float[a, b, {depth}] x) => (float[a, b, {columns}] y) {{
            y = com.microsoft.MatMulNBits
                <K = {depth}, N = {columns}, bits = {bits}, block_size = {block}>(x, w, s, {rest})
        }}""",
        **given,
    )


@pytest.mark.parametrize(
    ("bits", "depth", "columns", "block", "zero_points", "biased"),
    [
        (4, 64, 64, 32, None, False),
        (4, 150, 401, 32, "packed", True),
        (4, 77, 30, 16, "float", False),
        (4, 900, 70, 128, "packed", False),
        (4, 16, 3, 16, "packed", True),
        (8, 100, 50, 32, None, True),
        (8, 96, 70, 32, "packed", False),
        (2, 96, 70, 32, None, False),
    ],
)
def test_matmul_nbits(bits, depth, columns, block, zero_points, biased):
    model = nbits_model(bits, depth, columns, block, zero_points, biased)
    unbiased = nbits_model(bits, depth, columns, block, zero_points)
    matrix = run_in_onnxruntime(unbiased, np.eye(depth, dtype=np.float32)[None])[0]
    assert_is_linear_map(model, matrix, normal(columns) if biased else 0)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize(
    ("shape", "attributes", "settings"),
    [
        ((45, 37), "axis = 1", ()),
        ((45, 37), "axis = 0", (45,)),
        ((45, 37), "axis = -1", (37,)),
        ((45, 37), "axis = 0, block_size = 16", (3, 37)),
        ((45, 37), "axis = 1, block_size = 16", (45, 3)),
        ((3, 15, 37), "axis = 1", (15,)),
        ((3, 15, 37), "axis = 1, block_size = 6", (3, 3, 37)),
    ],
)
def test_dequantized_weights(dtype, shape, attributes, settings):
    given = {"q": integers(dtype, *shape), "s": scales(*settings), "z": integers(dtype, *settings)}
    weights = f"""<int64[2] shape = {{45, 37}}> {{
        flat = DequantizeLinear<{attributes}>(q, s, z)
        w = Reshape(flat, shape)"""
    alone = parse(f"net () => (float[45, 37] w) {weights} }}", 21, **given)
    matrix = ReferenceEvaluator(alone).run(None, {})[0]
    assert np.array_equal(backend.prepare(alone).run([])[0], matrix)
    head = "net (float[a, b, c] x) => (float[a, b, d] y)"
    assert_is_linear_map(parse(f"{head} {weights} y = MatMul(x, w) }}", 21, **given), matrix)
    transposed = parse(f"{head} {weights} t = Transpose(w) y = MatMul(x, t) }}", 21, **given)
    assert_is_linear_map(transposed, matrix.T)


def test_packed_weights_on_the_left():
    given = {"q": integers(np.int8, 45, 37), "s": scales(45)}
    graph = """net (float[37, n] x) => (float[45, n] y) {
        w = DequantizeLinear<axis = 0>(q, s)
        y = MatMul(w, x)
    }"""
    prepared, matrix = backend.prepare(parse(graph, **given)), given["q"] * given["s"][:, None]
    assert_close(prepared.run([normal(37, 5)])[0], matrix @ normal(37, 5))
    assert_close(prepared.gradients([normal(37, 5)], [normal(45, 5)])[0], matrix.T @ normal(45, 5))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("has_zero_points", [False, True])
def test_a_table_of_bytes(bits, has_zero_points):
    zero_points = integers(np.uint8, 50, -(-3 * bits // 8)) if has_zero_points else None
    inputs = [integers(np.uint8, 50, 6 * bits), np.array([[3, -1, 0]]), scales(50, 3), zero_points]
    model, given = one_node("com.microsoft.GatherBlockQuantized", inputs, bits=bits, block_size=16)
    assert_close(backend.prepare(model).run(given)[0], run_in_onnxruntime(model, *given.values()))


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("activations", [QuantType.QInt8, QuantType.QUInt8])
def test_static_quantization(tmp_path, per_channel, activations):
    model = quantize(
        network(), tmp_path, static=True, per_channel=per_channel, activation_type=activations
    )
    assert assert_matches_pytorch(model) == FLOAT_LAYERS


@pytest.mark.parametrize("per_channel", [False, True])
def test_the_operator_format(tmp_path, per_channel):
    options = {"static": True, "per_channel": per_channel, "activation_type": QuantType.QUInt8}
    model = quantize(network(), tmp_path, quant_format=QuantFormat.QOperator, **options)
    ops = {node.op_type for node in model.graph.node}
    assert ops >= {"QLinearConv", "QLinearAdd", "QLinearMatMul", "QGemm", "MaxPool"}
    assert assert_matches_pytorch(model, quantize(network(), tmp_path, **options)) == FLOAT_LAYERS


def test_a_file_with_a_fixed_batch_size(tmp_path):
    model = quantize(network(), tmp_path, static=True)
    expected = onnxtrain.Trainer(model).gradients(IMAGES, LABELS)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    for name, gradient in onnxtrain.Trainer(model).gradients(IMAGES, LABELS).items():
        assert_close(gradient, expected[name], 1e-4)


def test_float_weights_behind_a_pair_train(tmp_path):
    extra = {"AddQDQPairToWeight": True, "QuantizeBias": False}
    model = quantize(network(), tmp_path, static=True, per_channel=True, extra_options=extra)
    assert len(assert_matches_pytorch(model)) == len(network().graph.initializer)


@pytest.mark.parametrize("per_channel", [False, True])
def test_dynamic_quantization(tmp_path, per_channel):
    options = {"per_channel": per_channel, "weight_type": QuantType.QUInt8}
    model = quantize(network(), tmp_path, static=False, nodes_to_exclude=["first"], **options)
    assert {"ConvInteger", "MatMulInteger"} <= {node.op_type for node in model.graph.node}
    assert assert_matches_pytorch(model) == ["conv_b", "first_b", "first_w", "gemm_b", "last_b"]


def test_the_fused_forms_of_dynamic_quantization(tmp_path):
    graph = """net (float[n, 3, 8, 8] x) => (float[n, 5] logits) {
        a = Flatten(x)
        b = Mul(a, gain)
        c = MatMul(b, w1)
        d = MatMul(b, w2)
        e = Add(c, d)
        f = MatMul(e, w3)
        logits = Add(f, bias)
    }"""
    matrices = {"w1": normal(192, 20), "w2": normal(192, 20, seed=1), "w3": normal(20, 5) / 80}
    floats = parse(graph, gain=normal(192), bias=normal(5), **matrices)
    model = quantize(floats, tmp_path, static=False, per_channel=True)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    fused = onnx.load(tmp_path / "fused.onnx")
    ops = {node.op_type for node in fused.graph.node}
    assert {"DynamicQuantizeMatMul", "MatMulIntegerToFloat"} <= ops
    assert assert_matches_pytorch(fused, model) == ["bias", "gain"]


S, Z, CODES = np.float32(0.05), np.uint8(120), integers(np.uint8, 2, 4, 6, 6)
OTHER = [CODES[::-1], np.float32(0.03), np.uint8(99)]
QLINEAR = {
    "Add": ([CODES, S, Z, *OTHER, np.float32(0.0713), Z], {}),
    "Mul": ([CODES, S, Z, *OTHER, np.float32(0.0713), Z], {}),
    "Concat": ([np.float32(0.0713), Z, CODES, S, Z, *OTHER], {"axis": 1}),
    "Where": ([CODES > 99, CODES, S, Z, *OTHER, np.float32(0.0713), Z], {}),
    "Sigmoid": ([CODES, S, Z, S / 13, np.uint8(0)], {}),
    "LeakyRelu": ([CODES, S, Z, np.float32(0.0713), Z], {"alpha": 0.2}),
    "Softmax": ([CODES, S, Z, np.float32(1 / 256), np.uint8(0)], {"axis": 2, "opset": 13}),
    "AveragePool": ([CODES, S, Z, np.float32(0.0713), Z], {"kernel_shape": [3, 3]}),
    "GlobalAveragePool": ([CODES, S, Z, np.float32(0.0713), Z], {"channels_last": 1}),
}


@pytest.mark.parametrize("name", QLINEAR)
def test_qlinear_ops(name):
    inputs, attributes = QLINEAR[name]
    model, given = one_node(f"com.microsoft.QLinear{name}", inputs)
    model.graph.node[0].attribute.extend(onnx.helper.make_attribute(*a) for a in attributes.items())
    ours, theirs = backend.prepare(model).run(given)[0], run_in_onnxruntime(model, *given.values())
    np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize(
    ("zero_point", "least", "greatest"), [("", 0, 255), (", z", -128 - 3, 127 - 3)]
)
def test_a_pair_whose_zero_point_is_no_initializer(zero_point, least, greatest):
    graph = f"""net (float[n] x) => (float[n] y) <float s = {{0.25}}, int64[2] shape = {{2, -1}}> {{
        z = Constant<value = int8 {{3}}>()
        q = QuantizeLinear(x, s{zero_point})
        a = Reshape(q, shape)
        b = Transpose(a)
        y = DequantizeLinear(b, s{zero_point})
    }}"""
    x = torch.arange(-40, 70, 0.125, requires_grad=True)
    y = torch.fake_quantize_per_tensor_affine(x, 0.25, -least, 0, greatest - least)
    y, weights = y.reshape(2, -1).T, normal(len(x) // 2, 2)
    y.backward(torch.tensor(weights))
    prepared, given = backend.prepare(parse(graph)), [x.detach().numpy()]
    assert np.array_equal(prepared.run(given)[0], y.detach())
    assert np.array_equal(prepared.gradients(given, [weights])[0], x.grad)


def test_a_pair_of_eight_bit_floats():
    graph = """net (float[n] x) => (float[n] y) <float s = {2}> {
        q = QuantizeLinear<output_dtype = 17>(x, s)
        y = DequantizeLinear(q, s)
    }"""
    x = np.array([-1000, -3.3, 0, 890, 900], np.float32)
    gradient = backend.prepare(parse(graph, 21)).gradients([x], [np.ones_like(x)])[0]
    assert gradient.tolist() == [0, 1, 1, 1, 0]


def test_a_scale_trains_if_it_is_named():
    given = {"q": integers(np.int8, 45, 37), "s": scales(3, 37)}
    graph = """net (float[n, 45] x) => (float[n, 37] y) {
        w = DequantizeLinear<axis = 0, block_size = 16>(q, s)
        y = MatMul(x, w)
    }"""
    x, scale = normal(6, 45), torch.tensor(given["s"], requires_grad=True)
    matrix = torch.tensor(given["q"]) * scale.repeat_interleave(16, 0)[:45]
    cross_entropy(torch.tensor(x) @ matrix, torch.tensor(LABELS)).backward()
    trainer = onnxtrain.Trainer(parse(graph, 21, **given), trainable=["s"])
    assert_close(trainer.gradients(x, LABELS)["s"], scale.grad.numpy(), 1e-4)


def language_model(words=60, width=64):
    graph = f"""net (int64[n] ids) => (float[n, {words}] logits) {{
        a = Gather(table, ids)
        b = Gemm(a, w, bias)
        logits = MatMul(b, head)
    }}"""
    floats = {"w": normal(width, width) / 8, "bias": normal(width)}
    return parse(graph, 21, table=normal(words, width), head=normal(width, words) / 8, **floats)


@pytest.mark.parametrize(
    "options", [{}, {"is_symmetric": True}, {"quant_format": QuantFormat.QDQ}], ids=str
)
@pytest.mark.parametrize("external", [False, True])
def test_the_export_keeps_the_packed_tensors(tmp_path, options, external):
    if "quant_format" in options:
        options = options | {"op_types_to_quantize": ("MatMul",)}
    model, ids = quantize_weights(language_model(), **options), np.arange(6) * 7
    before = {t.name: onnx.numpy_helper.to_array(t).tobytes() for t in model.graph.initializer}
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=external, size_threshold=0)
    trainer = onnxtrain.Trainer(
        tmp_path / "m.onnx", optimizer=onnxtrain.optim.AdamW(lr=0.01), trainable=["w", "bias"]
    )
    losses = [trainer.train_step(ids, LABELS) for _ in range(20)]
    assert losses[-1] < losses[0] / 10
    trainer.export(tmp_path / "tuned.onnx")
    loss = loss_in_onnxruntime(tmp_path / "tuned.onnx", ids, LABELS, optimize=False)
    assert trainer.eval_step(ids, LABELS) == pytest.approx(loss, rel=1e-3)
    after = onnx.load(tmp_path / "tuned.onnx").graph.initializer
    changed = [t.name for t in after if onnx.numpy_helper.to_array(t).tobytes() != before[t.name]]
    assert sorted(changed) == ["bias", "w"]


def test_a_gemm_before_a_frozen_four_bit_product():
    model = nbits_model(4, 64, 64, 32, "packed")
    matrix = run_in_onnxruntime(model, np.eye(64, dtype=np.float32)[None])[0]
    graph = """net (float[n, 10] input) => (float[n, 64] y) { x = Gemm(input, gemm) }"""
    whole = parse(graph, gemm=normal(10, 64))
    whole.graph.node.extend(model.graph.node)
    whole.graph.initializer.extend(model.graph.initializer)
    x, gemm = normal(6, 10), torch.tensor(normal(10, 64), requires_grad=True)
    cross_entropy(torch.tensor(x) @ gemm @ torch.tensor(matrix), torch.tensor(LABELS)).backward()
    gradients = onnxtrain.Trainer(whole).gradients(x, LABELS)
    assert list(gradients) == ["gemm"]
    assert_close(gradients["gemm"], gemm.grad.numpy(), 1e-4)


@pytest.mark.parametrize("form", [QuantFormat.QDQ, QuantFormat.QOperator])
def test_artifacts_for_a_static_int8_classifier(tmp_path, form):
    options = {"static": True, "activation_type": QuantType.QUInt8}
    _, expected = gradients_in_torch(
        quantize(network(), tmp_path, **options), FLOAT_LAYERS, IMAGES, LABELS
    )
    artifacts.generate_artifacts(
        quantize(network(), tmp_path, quant_format=form, **options),
        requires_grad=FLOAT_LAYERS,
        loss=artifacts.LossType.CrossEntropyLoss,
        artifact_directory=tmp_path,
    )
    state = api.CheckpointState.load_checkpoint(tmp_path / "checkpoint")
    api.Module(tmp_path / "training_model.onnx", state)(IMAGES, LABELS)
    for name in FLOAT_LAYERS:
        assert_close(state.parameters[name].grad, expected[name], 1e-4)


@needs_ort
@pytest.mark.parametrize("kind", ["static", "dynamic", "weights"])
def test_ort_trains_the_written_backward_pass(tmp_path, kind):
    if kind == "weights":
        model = quantize_weights(network(), op_types_to_quantize=("MatMul",))
    else:
        types = {} if kind == "static" else {"weight_type": QuantType.QUInt8}
        model = quantize(network(), tmp_path, kind == "static", **types)
    names = ["first_w", "first_b"]
    generate(model, tmp_path, requires_grad=names, loss=CROSS_ENTROPY, optimizer=SGD)
    theirs = train_in_ort(tmp_path, [(IMAGES, LABELS)], 1.0)
    trainer = onnxtrain.Trainer(model, trainable=names)
    for name, gradient in trainer.gradients(IMAGES, LABELS).items():
        assert_close(trainer.parameters()[name] - theirs[name], gradient, 1e-4)


def test_inspect_gives_a_reason_for_each_tensor(tmp_path):
    model = quantize(network(), tmp_path, static=False)
    command = ["onnxtrain", "inspect", tmp_path / "quantized.onnx"]
    report = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    lines = {line.split()[0]: line for line in report.splitlines() if line}
    reasons = {"scale": "a quantization scale", "point": "zero point", "quantized": "stay packed"}
    endings = {t.name: t.name.split("_")[-1] for t in model.graph.initializer}
    assert set(endings.values()) >= set(reasons)
    for name, ending in endings.items():
        assert ending not in reasons or reasons[ending] in lines[name]


PEAK_OF_A_STEP = """
import sys, numpy, onnxtrain
def peak():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
before = peak()
onnxtrain.Trainer(sys.argv[1]).train_step(numpy.arange(4), numpy.arange(4))
print(peak() - before)
"""
LOOKUPS = {
    "blocks": "a = com.microsoft.GatherBlockQuantized<block_size = 64>(q, ids, s)",
    "floats": "a = Gather(w, ids)",
}


def peak_of_a_step(model, folder):
    onnx.save(model, folder / "m.onnx")
    command = [sys.executable, "-c", PEAK_OF_A_STEP, folder / "m.onnx"]
    return int(subprocess.run(command, check=True, capture_output=True).stdout)


@pytest.mark.parametrize("lookup", LOOKUPS)
def test_a_large_table_and_head_are_never_whole_in_floats(tmp_path, lookup):
    words, width = 49152, 576
    graph = f"""net (int64[n] ids) => (float[n, {words}] logits) {{
        w = DequantizeLinear<axis = 1, block_size = 64>(q, s)
        {LOOKUPS[lookup]}
        b = Mul(a, gain)
        logits = Gemm<transB = 1>(b, w)
    }}"""
    model = parse(graph, 21, s=scales(words, width // 64), gain=normal(width))
    codes = np.random.default_rng(0).bytes(words * width // 2)
    model.graph.initializer.append(
        onnx.TensorProto(
            name="q", data_type=onnx.TensorProto.INT4, dims=[words, width], raw_data=codes
        )
    )
    assert peak_of_a_step(model, tmp_path) < words * width * 4 / 2


def test_the_backward_pass_keeps_no_float_kernel(tmp_path):
    layers, width = 24, 1024
    stack = "".join(
        f"w{i} = DequantizeLinear<axis = 0>(q{i}, s) x{i + 1} = Conv(x{i}, w{i}) "
        for i in range(layers)
    )
    graph = f"""net (int64[n] ids) => (float[n, {width}] y) {{
        x0 = Gather(table, ids) {stack} y = Flatten(x{layers})
    }}"""
    codes = {f"q{i}": integers(np.int8, width, width, 1, 1) for i in range(layers)}
    model = parse(graph, table=normal(4, width, 1, 1), s=scales(width) / 100, **codes)
    assert peak_of_a_step(model, tmp_path) < layers * width * width * 4 * 0.6


@pytest.mark.parametrize(
    ("attribute", "value", "message"),
    [
        ("K", 200, "rows of 200 numbers of 4 bits do not fit"),
        ("N", 7, "its weights .* cannot be 7 rows"),
        ("bits", 3, "2, 4 or 8 bits"),
        ("block_size", 0, "block_size is 0"),
        ("block_size", 16, "a scale and a zero point"),
    ],
)
def test_attributes_that_do_not_fit_are_refused(attribute, value, message):
    model = nbits_model(4, 64, 64, 32, None)
    next(a for a in model.graph.node[0].attribute if a.name == attribute).i = value
    with pytest.raises(onnxtrain.Error, match=f"MatMulNBits.*{message}"):
        backend.prepare(model).run([normal(1, 1, 64)])


def test_fake_quant():
    x, weights = torch.arange(-9, 9, 0.125, requires_grad=True), normal(144)
    y = torch.fake_quantize_per_tensor_affine(x, 0.25, 3, -16, 15)
    y.backward(torch.tensor(weights))
    inputs = [x.detach().numpy(), np.float32(0.25), np.float32(3)]
    model, given = one_node("com.microsoft.FakeQuant", inputs, quant_min=-16, quant_max=15)
    assert np.array_equal(backend.prepare(model).run(given)[0], y.detach())
    assert np.array_equal(backend.prepare(model).gradients(given, [weights])[0], x.grad)


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 2e-2), ("fp16", 3e-3)])
@pytest.mark.parametrize("kind", ["weights", "dynamic"])
def test_sixteen_bit_products(tmp_path, kind, precision, tolerance):
    graph = """net (float[n, 201] x) => (float[n, 131] logits) {
        a = Mul(x, gain)
        b = MatMul(a, w1)
        c = Tanh(b)
        logits = MatMul(c, w2)
    }"""
    floats = parse(graph, 21, gain=normal(201), w1=normal(201, 900) / 14, w2=normal(900, 131) / 30)
    model = quantize_weights(floats) if kind == "weights" else quantize(floats, tmp_path, False)
    batch = normal(50, 201), np.arange(50)
    exact = onnxtrain.Trainer(model).gradients(*batch)["gain"]
    rounded = onnxtrain.Trainer(model, precision=precision).gradients(*batch)["gain"]
    assert not np.array_equal(rounded, exact)
    assert_close(rounded, exact, tolerance)
