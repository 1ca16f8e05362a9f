"""What ONNX's node tests leave thin: older opsets, long signals, equations and random draws."""

import numpy as np
import onnx
import pytest

from onnxtrain import backend
from support import normal, parse, run_in_onnxruntime


def one_node(op, opset, inputs=1, **attributes):
    ports = [
        onnx.helper.make_tensor_value_info(f"x{i}", onnx.TensorProto.FLOAT, None)
        for i in range(inputs)
    ]
    node = onnx.helper.make_node(op, [port.name for port in ports], ["y"], **attributes)
    graph = onnx.helper.make_graph([node], "net", ports, [onnx.ValueInfoProto(name="y")])
    return onnx.helper.make_model(
        graph, opset_imports=[onnx.helper.make_opsetid("", opset)], ir_version=9
    )


@pytest.mark.parametrize(
    ("op", "opset", "attributes"),
    [
        ("Clip", 7, {"min": -0.5, "max": 0.3}),
        ("Pad", 7, {"pads": [0, 1, 2, 1, 0, -1], "value": 3.0}),
        ("Pad", 10, {"pads": [0, 1, 2, 0, 2, 1], "mode": "reflect"}),
        ("Slice", 9, {"starts": [1, -3], "ends": [100, -1], "axes": [0, 2]}),
        ("Softmax", 11, {}),
        ("LogSoftmax", 11, {"axis": 0}),
        ("Hardmax", 11, {}),
        ("ReduceSum", 11, {"axes": [0, -1], "keepdims": 0}),
        ("ReduceLogSumExp", 13, {"axes": [1]}),
        ("Unsqueeze", 11, {"axes": [0, -1]}),
        ("Split", 11, {"split": [3]}),
        ("Dropout", 7, {"ratio": 0.5}),
        ("Flatten", 9, {"axis": 0}),
    ],
)
def test_older_forms_match_onnxruntime(op, opset, attributes):
    model, x = one_node(op, opset, **attributes), normal(3, 4, 5)
    np.testing.assert_allclose(
        backend.run_model(model, [x])[0], run_in_onnxruntime(model, x), rtol=1e-5, atol=1e-6
    )


@pytest.mark.parametrize("length", [1, 10, 131, 400, 2 * 257, 30_000])
@pytest.mark.parametrize("inverse", [0, 1])
def test_fourier_transforms_match_numpy(length, inverse):
    x = normal(2, length, 2)
    (y,) = backend.run_model(one_node("DFT", 17, inverse=inverse), [x])
    expected = (np.fft.ifft if inverse else np.fft.fft)(x.astype(float) @ [1, 1j])
    assert np.linalg.norm(y @ [1, 1j] - expected) < 1e-6 * np.linalg.norm(expected)


def test_random_equations_match_numpy():
    random = np.random.default_rng(0)
    sizes = dict(zip("abcdE", [2, 3, 4, 1, 5], strict=True))
    for _ in range(200):
        terms = [
            "".join(random.choice(list(sizes), random.integers(4)))
            for _ in range(random.integers(1, 4))
        ]
        batches = [[(), (3,), (2, 1), (2, 3)][random.integers(4)] for _ in terms]
        operands = [
            normal(*batch, *map(sizes.get, term))
            for batch, term in zip(batches, terms, strict=True)
        ]
        labels = random.permutation(sorted(set("".join(terms))))
        output = "->..." + "".join(labels[: random.integers(4)]) if random.integers(3) else ""
        equation = ",".join("..." + term for term in terms) + output
        (y,) = backend.run_model(one_node("Einsum", 12, len(terms), equation=equation), operands)
        np.testing.assert_allclose(
            y, np.einsum(equation, *operands), rtol=1e-4, atol=1e-5, err_msg=equation
        )


@pytest.mark.parametrize(
    ("op", "attributes", "mean", "deviation"),
    [
        ("RandomUniformLike", {"low": -1.0, "high": 3.0}, 1, 4 / np.sqrt(12)),
        ("RandomNormalLike", {"mean": 2.0, "scale": 0.5}, 2, 0.5),
        ("Bernoulli", {}, 0.2, 0.4),
        ("Multinomial", {"sample_size": 2}, 0.5, 0.5),
    ],
)
def test_random_draws_have_their_distributions(op, attributes, mean, deviation):
    (y,) = backend.run_model(
        one_node(op, 17, **attributes), [np.full((100_000, 2), 0.2, np.float32)]
    )
    assert (y.mean(), y.std()) == pytest.approx((mean, deviation), abs=0.01)


def test_editing_a_sequence():
    graph = """net (float[2] a, float[2] b) => (float[2, 2] y, float[2] z, int64 n)
    <int64 first = {0}, int64 last = {-1}> {
        empty = SequenceEmpty()
        one = SequenceInsert(empty, a)
        two = SequenceInsert(one, b, first)
        three = SequenceInsert(two, b)
        rest = SequenceErase(three, first)
        y = ConcatFromSequence<axis = 1, new_axis = 1>(rest)
        z = SequenceAt(two, last)
        n = SequenceLength(three)
    }"""
    outputs = backend.run_model(parse(graph), [np.float32([1, 2]), np.float32([3, 4])])
    assert [output.tolist() for output in outputs] == [[[1, 3], [2, 4]], [1, 2], 3]


@pytest.mark.parametrize(
    "name",
    [
        "FLOAT8E4M3FN",
        "FLOAT8E4M3FNUZ",
        "FLOAT8E5M2",
        "FLOAT8E5M2FNUZ",
        "FLOAT4E2M1",
        "INT4",
        "UINT2",
    ],
)
def test_every_code_of_a_narrow_initializer(name):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, name))
    codes = np.arange(256 if "8" in name else 4 if name == "UINT2" else 16, dtype=np.uint8).view(
        dtype
    )
    model = parse("net () => (float[n] y) { y = Cast<to = 1>(table) }", opset=25, table=codes)
    np.testing.assert_array_equal(backend.run_model(model, [])[0], codes.astype(np.float32))
