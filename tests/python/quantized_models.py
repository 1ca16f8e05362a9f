"""Files that ONNX Runtime's tools quantize, and their meaning in PyTorch."""

import numpy as np
import onnx
import torch
from onnxruntime import quantization
from onnxruntime.quantization import matmul_nbits_quantizer
from torch.nn import functional

from support import normal, parse


def network():
    """The layers 'first' and 'last' are to stay in floats."""
    model = parse(
        """net (float[n, 3, 8, 8] x) => (float[n, 5] logits) {
            a = Conv<pads = [1, 1, 1, 1]>(x, first_w, first_b)
            b = Conv<pads = [1, 1, 1, 1]>(a, conv_w, conv_b)
            c = Relu(b)
            d = Add(c, a)
            e = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(d)
            f = Flatten(e)
            g = MatMul(f, matrix)
            h = Gemm<transB = 1>(g, gemm_w, gemm_b)
            logits = Gemm(h, last_w, last_b)
        }""",
        first_w=normal(12, 3, 3, 3) / 5,
        first_b=normal(12),
        conv_w=normal(12, 12, 3, 3) / 10,
        conv_b=normal(12, seed=1),
        matrix=normal(192, 40) / 20,
        gemm_w=normal(32, 40) / 6,
        gemm_b=normal(32),
        last_w=normal(32, 5) / 6,
        last_b=normal(5),
    )
    for node in model.graph.node:
        node.name = {"a": "first", "logits": "last"}.get(node.output[0], node.output[0])
    return model


class Calibration(quantization.CalibrationDataReader):
    """Narrower than the tests' data, so that some values fall outside the range."""

    def __init__(self):
        self.batches = [{"x": normal(4, 3, 8, 8, seed=9) * 0.8}]

    def get_next(self):
        return self.batches.pop() if self.batches else None


def quantize(model, folder, static, **options):
    # With 7 bits, no processor's integer products saturate.
    options = {"nodes_to_exclude": ["first", "last"], "reduce_range": True} | options
    source, path = folder / "float.onnx", folder / "quantized.onnx"
    onnx.save(model, source)
    if static:
        quantization.quantize_static(source, path, Calibration(), **options)
    else:
        quantization.quantize_dynamic(source, path, **options)
    return onnx.load(path)


def quantize_weights(model, exclude=(), **options):
    options = {"block_size": 32, "op_types_to_quantize": ("MatMul", "Gather")} | options
    quantizer = matmul_nbits_quantizer.MatMulNBitsQuantizer(
        model,
        nodes_to_exclude=list(exclude),
        algo_config=matmul_nbits_quantizer.DefaultWeightOnlyQuantConfig(**options),
    )
    quantizer.process()
    return quantizer.model.model


def along(setting, x, axis):
    return setting.reshape([-1 if i == axis else 1 for i in range(x.ndim)])


def codes_of(x, scale, zero, axis=1):
    limits = torch.iinfo(zero.dtype)
    zero = along(zero.float(), x, axis)
    levels = torch.round(x / along(scale, x, axis)) + zero
    surrogate = x / along(scale, x, axis)
    exact = (levels + (surrogate - surrogate.detach())).float()
    return torch.fake_quantize_per_tensor_affine(exact, 1.0, 0, limits.min, limits.max)


def dynamic_codes_of(x):
    least, greatest = x.detach().min().clamp(max=0), x.detach().max().clamp(min=0)
    scale = (greatest - least) / 255
    zero = torch.round(-least / scale).to(torch.uint8)
    return codes_of(x, scale, zero), scale, zero


def centered(codes, zero, axis):
    return codes.float() - along(zero.float(), codes, axis)


IN_TORCH = {
    "Add": torch.add,
    "Cast": lambda x, to: x,
    "Conv": lambda x, w, b, pads: functional.conv2d(x, w, b, padding=pads[0]),
    "ConvInteger": lambda x, w, x_zero, w_zero, pads: functional.conv2d(
        centered(x, x_zero, 1), centered(w, w_zero, 0), padding=pads[0]
    ),
    "DequantizeLinear": lambda x, scale, zero, axis=1: (
        centered(x, zero, axis) * along(scale, x, axis)
    ),
    "DynamicQuantizeLinear": dynamic_codes_of,
    "Flatten": lambda x: x.flatten(1),
    "Gemm": lambda x, w, b, **flags: x @ (w.T if flags.get("transB") else w) + b,
    "MatMul": torch.matmul,
    "MatMulInteger": lambda a, b, a_zero, b_zero: centered(a, a_zero, 0) @ centered(b, b_zero, 1),
    "MaxPool": lambda x, kernel_shape, strides: functional.max_pool2d(x, kernel_shape, strides),
    "Mul": torch.mul,
    "QuantizeLinear": codes_of,
    "Relu": torch.relu,
    "Reshape": lambda x, shape: x.reshape(shape.tolist()),
}


def gradients_in_torch(model, trained, x, labels):
    """The loss and its gradients, with PyTorch's fake quantization for each rounding."""
    values = {"x": torch.tensor(x)}
    for tensor in model.graph.initializer:
        array = np.array(onnx.numpy_helper.to_array(tensor))
        values[tensor.name] = torch.tensor(array, requires_grad=tensor.name in trained)
    for node in model.graph.node:
        attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        results = IN_TORCH[node.op_type](*(values[name] for name in node.input), **attributes)
        results = results if isinstance(results, tuple) else [results]
        values.update(zip(node.output, results, strict=True))
    loss = functional.cross_entropy(values["logits"], torch.tensor(labels))
    loss.backward()
    return loss.item(), {name: values[name].grad.numpy() for name in trained}
