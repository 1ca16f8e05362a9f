"""Helpers that the tests share."""

import copy

import numpy as np
import onnx
import onnxruntime
import torch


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


def run_in_onnxruntime(model, *arrays):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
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


def in_module_terms(gradients, path):
    """Renames and transposes the Linear weights that an exporter folded."""
    graph = onnx.load(path, load_external_data=False).graph
    folded = {}
    for info in graph.value_info:
        for entry in info.metadata_props:
            if entry.key.endswith("folded_from") and info.name.startswith("val_"):
                folded[info.name] = entry.value.split("'")[1]
    for node in graph.node:
        if node.op_type == "MatMul" and node.input[1].startswith("onnx::"):
            scopes = node.name.split("/")[1:-1]
            pairs = zip(scopes, [*scopes[1:], ""], strict=True)
            path = [scope for scope, child in pairs if not child.startswith(scope + ".")]
            folded[node.input[1]] = ".".join([*path, "weight"])
    return {folded.get(name, name): g.T if name in folded else g for name, g in gradients.items()}
