"""ONNX's own node tests, forward and through a gradient check."""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import onnxtrain
from onnxtrain import backend

# Patterns of the cases that are left out, with the reason.
EXCLUDED = {
    "string|strnorm|regex|tfidf": "text is out of scope",
    "image_decoder": "image decoding is out of scope",
    "ai_onnx_ml": "ai.onnx.ml is out of scope",
    "^test_(adagrad|adam|momentum|nesterov)": "optimizers as graph nodes are not part of a model",
    "bernoulli|training_dropout(_default)?(_mask)?$": "it expects the draws of NumPy's generator",
    "dft_inverse(_opset19)?$": "where zero is exact, it expects 2e-7 with a tolerance of 1e-7",
    "attention_4d_causal_fp16_expanded": "it expects the float16 rounding of the unexpanded op",
    "dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "it counts ceil_mode's overhang as padding, which PyTorch and ONNX Runtime do not"
    ),
    "dequantizepacked": "the GGUF block formats are not built",
    "logsoftmax_small.*expanded": "as written, its sum rounds away the terms that it tests",
}

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    ALL_CASES = {case.name: case for case in load_model_tests(kind="node")}
CASES = [name for name in ALL_CASES if not any(re.search(pattern, name) for pattern in EXCLUDED)]


def as_arrays(values):
    def convert(value):
        if isinstance(value, list):
            return as_arrays(value)
        return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value

    return [convert(value) for value in values]


def test_few_cases_are_left_out():
    assert len(CASES) >= 0.95 * len(ALL_CASES)
    assert all(any(re.search(pattern, name) for name in ALL_CASES) for pattern in EXCLUDED)


@pytest.mark.parametrize("name", CASES)
def test_forward(name):
    case = ALL_CASES[name]
    prepared = backend.prepare(case.model)
    for inputs, expected in case.data_sets:
        outputs = prepared.run(as_arrays(inputs))
        for ours, theirs in zip(outputs, as_arrays(expected), strict=True):
            pair = (theirs, ours) if isinstance(theirs, list) else ([theirs], [ours])
            Runner.assert_similar_outputs(*pair, case.rtol, case.atol)


FLOATS = {getattr(onnx.TensorProto, name) for name in ("FLOAT", "DOUBLE", "FLOAT16", "BFLOAT16")}
TYPE_ATTRIBUTES = {
    "to",
    "dtype",
    "output_dtype",
    "output_datatype",
    "stash_type",
    "softmax_precision",
}


def widen(message):
    """Makes every float type in a proto float64, in which finite differences are precise."""
    if isinstance(message, onnx.TensorProto) and message.data_type in FLOATS:
        array = onnx.numpy_helper.to_array(message).astype(np.float64)
        message.CopyFrom(onnx.numpy_helper.from_array(array, message.name))
    elif isinstance(message, onnx.TypeProto.Tensor) and message.elem_type in FLOATS:
        message.elem_type = onnx.TensorProto.DOUBLE
    elif isinstance(message, onnx.AttributeProto) and message.name in (
        "value_float",
        "value_floats",
    ):
        array = np.array(onnx.helper.get_attribute_value(message), np.float64)
        message.CopyFrom(onnx.helper.make_attribute("value", onnx.numpy_helper.from_array(array)))
    elif isinstance(message, onnx.AttributeProto) and message.name in TYPE_ATTRIBUTES:
        message.i = onnx.TensorProto.DOUBLE if message.i in FLOATS else message.i
    else:
        if getattr(message, "op_type", "") == "ConstantOfShape" and not message.attribute:
            message.attribute.append(
                onnx.helper.make_attribute("value", onnx.numpy_helper.from_array(np.zeros(1)))
            )
        for field, value in message.ListFields():
            if field.message_type:
                for child in [value] if hasattr(value, "ListFields") else value:
                    widen(child)


def is_float(port):
    inner = port.type.sequence_type.elem_type if port.type.HasField("sequence_type") else port.type
    return inner.tensor_type.elem_type in FLOATS


# The float inputs that set a shape, a rate or a grid of samples, and have no derivative.
SETTINGS = {
    "Dropout": [1],
    "OneHot": [0, 1],
    "Range": [0, 1, 2],
    "Resize": [1, 2],
    "RoiAlign": [1],
    "Upsample": [1],
}


def varied_inputs(name):
    direct = ALL_CASES.get(re.sub(r"_expanded(_ver\d+)?$", "", name), ALL_CASES[name]).model.graph
    settings = {
        value
        for node in direct.node
        for i, value in enumerate(node.input)
        if i in SETTINGS.get(node.op_type, [])
    }
    return [
        i for i, port in enumerate(direct.input) if is_float(port) and port.name not in settings
    ]


DIFFERENTIABLE = [
    name
    for name in CASES
    if varied_inputs(name) and any(map(is_float, ALL_CASES[name].model.graph.output))
]


def each(function, *values):
    """Applies a function to a tensor, or to each tensor of a sequence."""
    if isinstance(values[0], list):
        return [function(*tensors) for tensors in zip(*values, strict=True)]
    return function(*values)


def dot(a, b):
    return np.sum(each(lambda x, y: np.sum(np.where(y == 0, 0, x) * y), a, b))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradient(name):
    model = onnx.ModelProto()
    model.CopyFrom(ALL_CASES[name].model)
    widen(model)
    prepared = backend.prepare(model)
    random = np.random.default_rng(0)

    def noise(x):
        return random.uniform(0.5, 1, np.shape(x)) * random.choice([-1, 1], np.shape(x))

    def moved_off_ties(x):
        x = np.clip(np.nan_to_num(np.asarray(x, np.float64), nan=0.5), -30, 30)
        x = np.where(x == 0, 0.1 * abs(noise(x)), x)
        return x * (1 - 1e-3 * random.random(x.shape)) + 1e-3 * abs(noise(x))

    inputs = as_arrays(ALL_CASES[name].data_sets[0][0])
    for i in varied_inputs(name):
        inputs[i] = each(moved_off_ties, inputs[i])
    weights = [
        each(lambda y: noise(y) * (abs(y) < 1e30), output) if is_float(port) else None
        for port, output in zip(model.graph.output, prepared.run(inputs), strict=True)
    ]
    gradients = prepared.gradients(inputs, weights)

    def total(index, direction, step):
        moved = each(lambda x, d: x + step * d, inputs[index], direction)
        outputs = prepared.run([*inputs[:index], moved, *inputs[index + 1 :]])
        return sum(dot(y, w) for y, w in zip(outputs, weights, strict=True) if w is not None)

    for i in varied_inputs(name):
        direction, step = each(noise, inputs[i]), 1e-6
        above, below = total(i, direction, step), total(i, direction, -step)
        rounding = 1e-14 * max(abs(above), 100) / step
        assert dot(gradients[i], direction) == pytest.approx(
            (above - below) / (2 * step), rel=1e-5, abs=rounding
        ), f"input {i}"


def damage(model, inputs, random):
    """Changes one attribute, or the shape, type or contents of one input."""
    numbers = [-3, -1, 0, 1, 2, 5]
    attributes = [
        a for node in model.graph.node for a in node.attribute if a.type in (a.INT, a.INTS)
    ]
    tensors = [i for i, value in enumerate(inputs) if isinstance(value, np.ndarray)]
    if attributes and random.random() < 0.3:
        attribute = attributes[random.integers(len(attributes))]
        if attribute.type == attribute.INT:
            attribute.i = random.choice(numbers)
        else:
            attribute.ints[:] = random.choice(
                numbers, max(len(attribute.ints) + random.integers(-1, 2), 0)
            )
    elif tensors:
        i = random.choice(tensors)
        x = inputs[i]
        shapes = [
            (),
            x.shape[1:],
            x.shape[:-1],
            (*x.shape, 2),
            (0, *x.shape[1:]),
            (*x.shape[:-1], 0),
            np.add(x.shape, 1),
            x.shape,
        ]
        inputs[i] = random.choice(numbers, tuple(shapes[random.integers(len(shapes))])).astype(
            x.dtype
        )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("seed", range(3))
def test_damaged_cases_run_or_are_refused(seed):
    refused = 0
    for index, name in enumerate(name for name in CASES if "expanded" not in name):
        model = onnx.ModelProto()
        model.CopyFrom(ALL_CASES[name].model)
        inputs = as_arrays(ALL_CASES[name].data_sets[0][0])
        damage(model, inputs, np.random.default_rng([seed, index]))
        try:
            backend.run_model(model, inputs)
        except onnxtrain.Error:
            refused += 1
    assert refused > 300
