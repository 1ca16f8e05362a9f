"""Helpers that the tests share."""

import copy

import numpy as np
import onnx
import onnxruntime
import torch

from onnxtrain import backend


def parse(graph, opset=17, **initializers):
    """A model from ONNX's text format, with these arrays as initializers."""
    header = f'<ir_version: 9, opset_import: ["" : {opset}, "com.microsoft" : 1, "custom" : 1]>'
    model = onnx.parser.parse_model(header + graph)
    for name, array in initializers.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def classifier():
    """Four features to three classes, through BatchNorm and Dropout."""
    return parse(
        """net (float[batch, 4] x) => (float[batch, 3] logits)
        <float rate = {0.25}, bool on = {1}> {
            a = Gemm(x, w1, b1)
            b, new_mean, new_var = BatchNormalization<training_mode = 1>(a, scale, shift, mean, var)
            c = Relu(b)
            d = Dropout(c, rate, on)
            logits = Gemm(d, w2, b2)
        }""",
        w1=normal(4, 8),
        b1=normal(8),
        scale=np.ones(8, np.float32),
        shift=np.zeros(8, np.float32),
        mean=np.zeros(8, np.float32),
        var=np.ones(8, np.float32),
        w2=normal(8, 3),
        b2=normal(3),
    )


def examples(rows, seed=0):
    x = normal(rows, 4, seed=seed)
    return x, x[:, :3].argmax(1)


def state_of(trainer):
    """Everything that a failed call must leave alone, in a form that compares with ==."""
    arrays = trainer.parameters() | trainer.statistics()
    return trainer.step, {name: array.tobytes() for name, array in arrays.items()}


def run_in_onnxruntime(model, *arrays, optimize=True):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(source, options)
    names = [port.name for port in session.get_inputs()]
    return session.run(None, dict(zip(names, map(np.asarray, arrays), strict=True)))[0]


def torch_gradients(module, loss_fn, batch, dtype):
    module = copy.deepcopy(module).to(dtype)
    *inputs, target = [x.to(dtype) if x.is_floating_point() else x for x in batch]
    loss = loss_fn(module(*inputs), target)
    loss.backward()
    named = module.named_parameters()
    return loss.item(), {name: p.grad.double().numpy() for name, p in named if p.grad is not None}


def assert_gradients_match(ours, module, loss_fn, batch):
    """Each is within 1e-4 of PyTorch's, or twice PyTorch's own error, or 1e-6 of the whole."""
    _, exact = torch_gradients(module, loss_fn, batch, torch.float64)
    _, single = torch_gradients(module, loss_fn, batch, torch.float32)
    assert sorted(ours) == sorted(exact)
    whole = np.sqrt(sum(np.sum(gradient**2) for gradient in exact.values()))
    for name, expected in exact.items():
        assert ours[name].shape == expected.shape, name
        error = np.linalg.norm(ours[name] - expected)
        own_error = np.linalg.norm(single[name] - expected)
        assert error < max(1e-4 * np.linalg.norm(expected), 2 * own_error, 1e-6 * whole), name


def one_node(op, inputs, outputs=("y",), opset=21, **attributes):
    """A model of one node, and its inputs. An input of None, or an output of "", is absent."""
    domain, _, name = op.rpartition(".")
    given = {f"input{i}": np.asarray(x) for i, x in enumerate(inputs) if x is not None}
    names = ["" if x is None else f"input{i}" for i, x in enumerate(inputs)]
    types = {key: onnx.helper.np_dtype_to_tensor_dtype(x.dtype) for key, x in given.items()}
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(name, names, outputs, domain=domain, **attributes)],
        name,
        [onnx.helper.make_tensor_value_info(key, types[key], x.shape) for key, x in given.items()],
        [onnx.ValueInfoProto(name=output) for output in outputs if output],
    )
    imports = [onnx.helper.make_opsetid("", opset), onnx.helper.make_opsetid("com.microsoft", 1)]
    return onnx.helper.make_model(graph, opset_imports=imports, ir_version=9), given


def run_node(op, inputs, outputs=("y",), **attributes):
    model, given = one_node(op, inputs, outputs, **attributes)
    return backend.prepare(model).run(given)


def assert_node_matches_onnxruntime(op, inputs, outputs=("y",), **attributes):
    model, given = one_node(op, inputs, outputs, **attributes)
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, given)
    for ours, theirs in zip(backend.prepare(model).run(given), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=2e-5, strict=True)


def assert_node_gradients(op, inputs, outputs=("y",), **attributes):
    """The float32 gradients, along a random direction, against float64 finite differences."""
    model, given = one_node(op, inputs, outputs, **attributes)
    wide = [x.astype(float) if x is not None and x.dtype == np.float32 else x for x in inputs]
    wide_model, wide_given = one_node(op, wide, outputs, **attributes)
    exact = backend.prepare(wide_model)
    weights = [
        normal(*y.shape, seed=7) if y.dtype.kind == "f" else None for y in exact.run(wide_given)
    ]

    def total(name, step):
        results = exact.run(wide_given | {name: wide_given[name] + step})
        return sum(np.sum(y * w) for y, w in zip(results, weights, strict=True) if w is not None)

    gradients = backend.prepare(model).gradients(given, weights)
    for (name, x), gradient in zip(given.items(), gradients, strict=True):
        if x.dtype == np.float32:
            step = normal(*x.shape, seed=8).astype(float) * 1e-6
            change = (total(name, step) - total(name, -step)) / 2
            assert abs(np.sum(gradient * step) - change) < 1e-10 * max(np.linalg.norm(gradient), 1)


def under_first_names(arrays, module):
    """A tied parameter has several names, and PyTorch lists it under the first."""
    first = {id(parameter): name for name, parameter in module.named_parameters()}
    return {first[id(module.get_parameter(name))]: array for name, array in arrays.items()}


def matmul_flops(trainer, batch):
    """What the matrix products of one forward and backward pass add up to."""
    with trainer.profile() as profile:
        trainer.gradients(*batch)
    return sum(kernel.flops for kernel in profile.kernels if kernel.op == "matmul")
