"""The com.microsoft ops, beside ONNX Runtime and finite differences."""

import numpy as np
import onnx
import pytest
import torch
from onnxruntime.transformers.optimizer import optimize_model
from torch.nn.functional import cross_entropy

import models
import onnxtrain
from support import (
    assert_node_gradients,
    assert_node_matches_onnxruntime,
    normal,
    one_node,
    run_node,
    torch_gradients,
)


def ints(*numbers, dtype=np.int32):
    return np.array(numbers, dtype)


def case(op, *inputs, outputs=("y",), **attributes):
    return f"com.microsoft.{op}", list(inputs), outputs, attributes


X, ROW = normal(2, 3, 8), normal(8)
SKIP = (X, normal(2, 3, 8, seed=1), ROW, normal(8, seed=1))
SUM = ("y", "", "", "sum")
IDS, PADDING = ints([4, 0, 2], [1, 1, 3]), ints([1, 1, 1], [1, 1, 0])
EMBED = (IDS, IDS % 2, normal(5, 8), normal(6, 8), normal(2, 8), ROW, normal(8, seed=1))
CONV = (normal(2, 4, 6, 5), normal(6, 2, 3, 3), normal(6))
CONV_ATTRIBUTES = {"group": 2, "pads": [1, 1, 1, 1], "kernel_shape": [3, 3]}
GEMM = (normal(3, 4), normal(5, 4), normal(5))

PROJECTED = (X, normal(8, 24) / 3, normal(24))
QKV = (X, normal(2, 4, 8), normal(2, 4, 6))
PAST = (normal(2, 2, 2, 4), normal(2, 2, 2, 4, seed=1))
PRESENT = ("y", "keys", "values")
TABLES = (np.cos(normal(9, 8)), np.sin(normal(9, 8)))


def grouped(length, past, lengths, *rest, packed=False, **attributes):
    """Four heads of width 16 that share two."""
    rows = len(lengths)
    qkv = [normal(rows, length, 16 * heads, seed=i) for i, heads in enumerate((4, 2, 2))]
    qkv = [np.concatenate(qkv, 2), None, None] if packed else qkv
    cache = [None if past is None else normal(rows, 2, past, 16, seed=i) for i in (3, 4)]
    inputs = [*qkv, *cache, ints(*lengths) - 1, np.array(max(lengths), np.int32), *rest]
    attributes |= {"num_heads": 4, "kv_num_heads": 2}
    return case("GroupQueryAttention", *inputs, outputs=PRESENT, **attributes)


CASES = {
    "gelu": case("Gelu", X),
    "bias-gelu": case("BiasGelu", X, ROW),
    "fast-gelu": case("FastGelu", X, ROW),
    "quick-gelu": case("QuickGelu", X, alpha=1.3),
    "matmul": case("FusedMatMul", normal(2, 4, 3), normal(5, 4), transA=1, transB=1, alpha=0.4),
    "matmul-batch": case(
        "FusedMatMul",
        normal(3, 2, 6, 4),
        normal(5, 2, 6, 4),
        transBatchA=1,
        transBatchB=1,
        transB=1,
    ),
    "gemm": case(
        "FusedGemm", *GEMM, transB=1, alpha=0.5, activation="LeakyRelu", activation_alpha=0.2
    ),
    "gemm-selu": case(
        "FusedGemm", *GEMM, transB=1, activation="Selu", activation_alpha=1.2, activation_gamma=0.7
    ),
    "conv": case("FusedConv", *CONV, normal(2, 6, 6, 5), activation="Relu", **CONV_ATTRIBUTES),
    "conv-clip": case(
        "FusedConv", *CONV, activation="Clip", activation_params=[-1.0, 2.0], **CONV_ATTRIBUTES
    ),
    "skip-norm": case("SkipLayerNormalization", *SKIP, normal(8, seed=2), outputs=SUM, epsilon=0.1),
    "skip-norm-shared": case("SkipLayerNormalization", X, normal(3, 8), ROW),
    "skip-rms": case("SkipSimplifiedLayerNormalization", *SKIP, outputs=SUM, epsilon=0.1),
    "embed": case("EmbedLayerNormalization", *EMBED, PADDING, outputs=("y", "index", "sum")),
    "embed-positions": case(
        "EmbedLayerNormalization",
        IDS,
        None,
        *EMBED[2:4],
        None,
        *EMBED[5:],
        None,
        ints([5, 0, 3]),
        outputs=("y", "index"),
    ),
    "attention": case("Attention", *PROJECTED, PADDING, num_heads=2, mask_filter_value=-3.0),
    "attention-lengths": case("Attention", *PROJECTED, ints(2, 3), num_heads=2, scale=0.3),
    "attention-left-padded": case("Attention", *PROJECTED, ints(3, 2, 1, 0), num_heads=2),
    "attention-widths": case(
        "Attention",
        *PROJECTED,
        ints(*[np.tri(3)] * 2),
        None,
        normal(1, 2, 3, 3),
        num_heads=2,
        qkv_hidden_sizes=[6, 6, 12],
    ),
    "attention-past": case(
        "Attention",
        *PROJECTED,
        None,
        np.stack(PAST),
        outputs=("y", "present"),
        num_heads=2,
        unidirectional=1,
    ),
    "heads": case(
        "MultiHeadAttention",
        *QKV,
        normal(22),
        ints([1, 0, 1, 1], [1, 1, 0, 0]),
        normal(2, 1, 3, 4),
        num_heads=2,
    ),
    "heads-cached": case("MultiHeadAttention", X, *PAST, normal(24), num_heads=2),
    "heads-past": case(
        "MultiHeadAttention",
        X,
        X * 2,
        X + 1,
        normal(24),
        None,
        None,
        *PAST,
        outputs=PRESENT,
        num_heads=2,
        unidirectional=1,
    ),
    "rotary": case("RotaryEmbedding", normal(2, 3, 32), IDS.astype(np.int64), *TABLES),
    "rotary-partial": case(
        "RotaryEmbedding",
        normal(2, 2, 3, 20),
        ints(4, dtype=np.int64),
        *TABLES,
        interleaved=1,
        num_heads=2,
        rotary_embedding_dim=16,
    ),
    "grouped": grouped(5, None, (5, 5)),
    "grouped-rotary": grouped(5, 0, (5, 5), *TABLES, packed=True, do_rotary=1, softcap=2.0),
    "grouped-window": grouped(5, None, (5,), local_window_size=2, smooth_softmax=1),
    "grouped-both-ways": grouped(5, None, (5,), causal=0),
    "grouped-sink": grouped(5, None, (5,), None, None, None, normal(1, 4, 5, 5), normal(4)),
    "grouped-chunk": grouped(3, 4, (7,), *TABLES, do_rotary=1, rotary_interleaved=1),
    "grouped-token": grouped(1, 4, (5, 5), *TABLES, ints([7], [2], dtype=np.int64), do_rotary=1),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name):
    op, inputs, outputs, attributes = CASES[name]
    assert_node_matches_onnxruntime(op, inputs, outputs, **attributes)
    assert_node_gradients(op, inputs, outputs, **attributes)


def outputs_of(op, inputs, outputs, attributes):
    return run_node(op, inputs, outputs, **attributes)


def test_packed_inputs_mean_the_same():
    parts = [normal(2, 3, 8, seed=i) for i in range(3)]
    packed = np.stack([part.reshape(2, 3, 2, 4) for part in parts], 3)
    expected = outputs_of(*case("MultiHeadAttention", *parts, num_heads=2))
    for inputs in ([packed], [parts[0], packed[:, :, :, 1:]]):
        result = outputs_of(*case("MultiHeadAttention", *inputs, num_heads=2))
        np.testing.assert_allclose(result, expected, atol=1e-6)


@pytest.mark.parametrize(("length", "past", "lengths"), [(5, None, (5, 3)), (1, 6, (5, 2))])
def test_each_row_has_its_own_length(length, past, lengths):
    """Only the tokens before a row's length are specified, so each is run alone to compare."""
    op, inputs, outputs, attributes = grouped(length, past, lengths, *TABLES, do_rotary=1)
    y = run_node(op, inputs, outputs, **attributes)[0]
    for row, total in enumerate(lengths):
        new = min(length, total)
        alone = [x[row : row + 1, :new] for x in inputs[:3]]
        alone += [None if x is None else x[row : row + 1, :, : total - new] for x in inputs[3:5]]
        alone += [ints(total - 1), np.array(total, np.int32), *TABLES]
        assert_node_matches_onnxruntime(op, alone, outputs, **attributes)
        expected = run_node(op, alone, outputs, **attributes)[0]
        np.testing.assert_allclose(y[row, :new], expected[0], atol=1e-5)


def test_queries_and_keys_are_normalised_before_rotation():
    scales = normal(16), normal(16, seed=1)
    op, inputs, outputs, attributes = grouped(5, None, (5,), *TABLES, do_rotary=1)
    result = run_node(op, [*inputs, *[None] * 5, *scales], outputs, **attributes)[0]
    for i, scale in enumerate(scales):
        heads = inputs[i].reshape(1, 5, -1, 16)
        heads = heads / np.sqrt(np.mean(heads**2, 3, keepdims=True) + 1e-6) * scale
        inputs[i] = heads.reshape(1, 5, -1)
    np.testing.assert_allclose(result, run_node(op, inputs, outputs, **attributes)[0], atol=1e-5)


REFUSED = {
    "attribute 'newer' is not supported": case("Gelu", X, newer=1),
    "input 1 is missing": case("FusedMatMul", X),
    "needs a bias of shape": case("BiasGelu", X, normal(3)),
    "activation 'Wave' is not supported": case("FusedGemm", *GEMM, transB=1, activation="Wave"),
    "token id 5 at": case("EmbedLayerNormalization", IDS + 1, *EMBED[1:]),
    "num_heads is 0": case("Attention", *PROJECTED, num_heads=0),
    "into 3 heads": case("Attention", *PROJECTED, num_heads=3),
    "cannot cut weights": case("Attention", *PROJECTED, num_heads=2, qkv_hidden_sizes=[8, -8, 24]),
    "do_rotary is not supported": case("Attention", *PROJECTED, num_heads=2, do_rotary=1),
    "mask of shape .* is not": case("Attention", *PROJECTED, ints(*[1] * 8), num_heads=2),
    "does not fit the scores": case(
        "MultiHeadAttention", *QKV, None, None, normal(5, 2, 2, 3, 4), num_heads=2
    ),
    "position 9 at": case("RotaryEmbedding", normal(2, 3, 32), ints(7, dtype=np.int64), *TABLES),
    "quantized cache is not": grouped(5, None, (5,), k_quant_type="PER_TENSOR"),
    "write index -2": grouped(3, 4, (7, 1)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_nodes_are_refused(message):
    with pytest.raises(onnxtrain.Error, match=message):
        outputs_of(*REFUSED[message])


def test_a_bert_that_onnxruntime_fused_matches_pytorch(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "num_attention_heads": 4, "intermediate_size": 80}
    module = models.BertClassifier(
        vocab_size=100, num_hidden_layers=2, attn_implementation="eager", **sizes
    ).eval()
    for parameter in module.parameters():
        parameter.data += torch.randn_like(parameter) / 10
    mask = (torch.arange(9) < torch.tensor([[9], [4], [6]])).long()
    batch = torch.randint(1, 100, (3, 9)), mask, torch.tensor([0, 1, 1])
    axes = {name: {0: "batch", 1: "length"} for name in ("input_ids", "attention_mask")}
    path = models.export(module, batch[:-1], tmp_path / "plain.onnx", axes, opset_version=14)
    fused = str(tmp_path / "fused.onnx")
    optimize_model(str(path), "bert", num_heads=4, hidden_size=48).save_model_to_file(fused)
    fused_ops = {node.op_type for node in onnx.load(fused).graph.node if node.domain}
    assert fused_ops == {
        "Attention",
        "BiasGelu",
        "EmbedLayerNormalization",
        "SkipLayerNormalization",
    }

    ours = onnxtrain.Trainer(fused).gradients(*batch)
    _, exact = torch_gradients(module, cross_entropy, batch, torch.float64)
    # The optimizer renames, transposes and merges weights, but keeps every element.
    assert sum("LayerNorm" in name for name in exact.keys() & ours.keys()) == 10
    for name in exact.keys() & ours.keys():
        np.testing.assert_allclose(ours[name], exact[name], rtol=1e-3, atol=1e-6, err_msg=name)
    elements = [
        np.sort(np.concatenate([g.ravel() for g in side.values()])) for side in (ours, exact)
    ]
    np.testing.assert_allclose(*elements, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("name", ["rotary", "grouped-rotary"])
def test_rotary_tables_do_not_train(name):
    op, inputs, _, attributes = CASES[name]
    model, given = one_node(op, inputs, **attributes)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, key) for key, x in given.items())
    del model.graph.input[:]
    assert "input0" in (trained := onnxtrain.Trainer(model, "mse").parameters())
    assert not any(x.shape == TABLES[0].shape for x in trained.values())
