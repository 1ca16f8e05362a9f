"""What people ran into with other ONNX trainers: gradients, refused files and wrong results."""

import copy

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

import models
import onnxtrain
from architectures import Net, distilbert
from support import assert_gradients_match, classifier, examples, normal, parse, run_in_onnxruntime


def export(module, inputs, folder, **options):
    axes = {f"x{i}": {} for i in range(len(inputs))}
    return models.export(copy.deepcopy(module), inputs, folder / "m.onnx", axes, **options)


def cifar_net():
    return nn.Sequential(
        nn.Conv2d(3, 4, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(4 * 14 * 14, 10)
    )


def gru_net():
    def forward(m, x):
        return m.head(m.gru(m.table(x))[0])

    return Net(forward, table=nn.Embedding(9, 4), gru=nn.GRU(4, 8), head=nn.Linear(8, 3))


def encoder():
    layer = nn.TransformerEncoderLayer(512, 8, 64, dropout=0.0, activation="gelu")
    return nn.TransformerEncoder(layer, 6, enable_nested_tensor=False)


# Each entry: the module, its inputs, and options for the exporter.
CASES = {
    "resize": (
        lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.Upsample(scale_factor=2), nn.Conv2d(4, 2, 3)),
        lambda: [torch.randn(1, 3, 8, 8)],
        {},
    ),
    "conv_transpose": (
        lambda: nn.ConvTranspose2d(4, 3, 2, 2),
        lambda: [torch.randn(1, 4, 4, 4)],
        {},
    ),
    "gru": (gru_net, lambda: [torch.randint(0, 9, (5, 2))], {}),
    "max_pool": (cifar_net, lambda: [torch.randn(32, 3, 32, 32)], {}),
    "layer_norm_with_one_output": (
        lambda: nn.Sequential(nn.LayerNorm(784), nn.Linear(784, 10)),
        lambda: [torch.randn(8, 784)],
        {"opset_version": 17},
    ),
    "distilbert": (
        distilbert,
        lambda: [torch.randint(1, 60, (1, 10)), torch.ones(1, 10).long()],
        {},
    ),
    "six_cloned_encoder_layers": (encoder, lambda: [torch.randn(10, 32, 512)], {}),
}


@pytest.mark.parametrize("case", CASES)
def test_every_parameter_gets_its_gradient(tmp_path, case):
    build, make_inputs, options = CASES[case]
    torch.manual_seed(0)
    module, inputs = build(), make_inputs()
    batch = *inputs, torch.randn_like(module(*inputs))
    trainer = onnxtrain.Trainer(export(module, inputs, tmp_path, **options), "mse", trainable="*")
    assert_gradients_match(trainer.gradients(*batch), module, mse_loss, batch)


UNARY_IN_TORCH = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Cos Cosh Erf Exp Floor Log Neg
    Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Sqrt Tan Tanh"""
UNARY = {op: getattr(torch, op.lower()) for op in UNARY_IN_TORCH.split()} | {
    "Elu": nn.functional.elu,
    "HardSwish": nn.functional.hardswish,
    "LeakyRelu": nn.functional.leaky_relu,
    "Mish": nn.functional.mish,
    "Softplus": nn.functional.softplus,
    "Softsign": nn.functional.softsign,
}


@pytest.mark.parametrize("op", UNARY)
def test_a_layer_before_each_unary_op(op):
    torch.manual_seed(0)
    module = Net(lambda m, x: UNARY[op](m.fc(x)) + m.fc(x) ** 2, fc=nn.Linear(3, 2))
    nn.init.constant_(module.fc.bias, 0.05 if op in ("Acos", "Asin", "Atanh", "Tan") else 2)
    graph = f"""net (float[4, 3] x) => (float[4, 2] y) {{
        a = Gemm<transB = 1>(x, weight, bias)
        b = {op}(a)
        c = Mul(a, a)
        y = Add(b, c)
    }}"""
    model = parse(graph, 18, **module.fc.state_dict())
    batch = torch.randn(4, 3) / 3, torch.randn(4, 2)
    gradients = onnxtrain.Trainer(model, "mse").gradients(*batch)
    gradients = {f"fc.{name}": gradient for name, gradient in gradients.items()}
    assert_gradients_match(gradients, module, mse_loss, batch)


@pytest.mark.parametrize("ir_version", [3, 10, onnx.IR_VERSION])
def test_any_ir_version_trains_and_is_kept(tmp_path, ir_version):
    graph = "net (float[n, 4] x, float[4, 3] w) => (float[n, 3] y) { y = MatMul(x, w) }"
    model = parse(graph, 8, w=normal(4, 3))
    model.ir_version = ir_version
    trainer = onnxtrain.Trainer(model)
    assert trainer.train_step(*examples(8)) > trainer.train_step(*examples(8))
    trainer.export(tmp_path / "m.onnx")
    assert onnx.load(tmp_path / "m.onnx").ir_version == ir_version


def test_naming_every_initializer_leaves_the_statistics_to_the_batches():
    names = ["w1", "b1", "scale", "shift", "mean", "var", "w2", "b2"]
    trainer = onnxtrain.Trainer(classifier(), trainable=names)
    assert set(trainer.gradients(*examples(8))) == set(names) - {"mean", "var"}
    trainer.train_step(*examples(8))
    assert np.all(trainer.statistics()["mean"] != 0)


def test_the_export_has_batch_norm_in_inference_form(tmp_path):
    module, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)), torch.randn(8, 3, 8, 8)
    trainer = onnxtrain.Trainer(export(module, [x], tmp_path), "mse")
    trainer.train_step(x, torch.zeros(8, 4, 6, 6))
    trainer.export(tmp_path / "out.onnx")
    node = onnx.load(tmp_path / "out.onnx").graph.node[-1]
    assert (node.op_type, len(node.output)) == ("BatchNormalization", 1)
    assert onnx.helper.get_node_attr_value(node, "training_mode") == 0


def test_only_the_head_of_a_frozen_backbone_moves(tmp_path):
    x, labels = torch.randn(4, 3, 32, 32), torch.arange(4)
    trainer = onnxtrain.Trainer(export(cifar_net().eval(), [x], tmp_path), trainable="4.*")
    before, loss = trainer.parameters(), trainer.train_step(x, labels)
    moved = [name for name, now in trainer.parameters().items() if np.any(now != before[name])]
    assert moved == ["4.bias", "4.weight"]
    assert trainer.eval_step(x, labels) < loss


@pytest.mark.parametrize(
    ("build", "shape"), [(lambda: models.mlp(784, 128, 10), [784]), (cifar_net, [3, 32, 32])]
)
def test_each_step_follows_pytorch_whatever_the_last_left_in_memory(tmp_path, build, shape):
    torch.manual_seed(0)
    module = build()
    trainer = onnxtrain.Trainer(export(module, [torch.randn(32, *shape)], tmp_path))
    optimizer = torch.optim.AdamW(module.double().parameters())
    for _ in range(10):
        x, labels = torch.rand(32, *shape), torch.randint(0, 10, (32,))
        trainer.gradients(x * 1e6, labels)
        optimizer.zero_grad()
        loss = cross_entropy(module(x.double()), labels)
        loss.backward()
        optimizer.step()
        assert trainer.train_step(x, labels) == pytest.approx(loss.item(), rel=1e-4)


def test_a_decoder_with_many_outputs_needs_none_named():
    outputs = "".join(f", float[n, t, 4] present_{i}" for i in range(64))
    graph = f"""net (int64[n, t] input_ids) => (float[n, t, 9] logits{outputs}) {{
        h = Gather(table, input_ids)
        logits = MatMul(h, head)
        {" ".join(f"present_{i} = Neg(h)" for i in range(64))}
    }}"""
    model, ids = (
        parse(graph, table=normal(9, 4), head=normal(4, 9)),
        np.arange(10).reshape(2, 5) % 9,
    )
    logits = torch.from_numpy(run_in_onnxruntime(model, ids))
    expected = cross_entropy(logits.transpose(1, 2), torch.from_numpy(8 - ids)).item()
    assert onnxtrain.Trainer(model).train_step(ids, 8 - ids) == pytest.approx(expected, rel=1e-5)
