"""RNN, GRU and LSTM."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import models
import onnxtrain
from support import (
    assert_gradients_match,
    assert_node_gradients,
    assert_node_matches_onnxruntime,
    normal,
    run_node,
)


class Classifier(nn.Module):
    """Reads every step's output, and the final states."""

    def __init__(self, layer, **options):
        super().__init__()
        self.layer = layer(5, 19, num_layers=2, **options)
        self.head = nn.Linear(19 * (1 + self.layer.bidirectional), 3)
        self.tail = nn.Linear(19, 3)

    def forward(self, x, lengths=None):
        if lengths is not None:
            x = pack_padded_sequence(x, lengths)
        y, last = self.layer(x)
        y = y if lengths is None else pad_packed_sequence(y)[0]
        last = sum(last) if isinstance(last, tuple) else last
        return self.head(y.mean(int(self.layer.batch_first))) + self.tail(last.sum(0))


LAYERS = {
    "tanh": (nn.RNN, {}),
    "relu": (nn.RNN, {"nonlinearity": "relu", "bidirectional": True}),
    "gru": (nn.GRU, {"bidirectional": True}),
    "gru-batch-first": (nn.GRU, {"batch_first": True, "bias": False}),
    "lstm": (nn.LSTM, {"bidirectional": True}),
}


@pytest.mark.parametrize("packed", [False, True], ids=["padded", "packed"])
@pytest.mark.parametrize("name", LAYERS)
def test_gradients_match_pytorch_at_two_shapes(name, packed, tmp_path):
    layer, options = LAYERS[name]
    torch.manual_seed(0)
    module = Classifier(layer, **options | ({"batch_first": False} if packed else {}))

    def make_batch(steps, rows):
        x = torch.randn(steps, rows, 5).transpose(0, int(module.layer.batch_first))
        lengths = [torch.linspace(steps, 1, rows).long()] * packed
        return x, *lengths, torch.randint(0, 3, (rows,))

    axes = {"x": {0: "first", 1: "second"}} | ({"lengths": {0: "second"}} if packed else {})
    path = models.export(module, make_batch(3, 2)[:-1], tmp_path / "model.onnx", axes)
    trainer = onnxtrain.Trainer(path)
    for batch in (make_batch(7, 4), make_batch(12, 61)):
        assert_gradients_match(trainer.gradients(*batch), module, cross_entropy, batch)


GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer(op, direction="forward", lengths=(4, 1, 3), width=6, peepholes=False):
    """The inputs, outputs and attributes of a node that takes four steps."""
    sides, gates, rows = 1 + (direction == "bidirectional"), GATES[op] * width, len(lengths)
    inputs = [
        normal(4, rows, 5),
        normal(sides, gates, 5) / 2,
        normal(sides, gates, width) / width**0.5,
        normal(sides, 2 * gates) / 2,
        np.array(lengths, np.int32),
        normal(sides, rows, width),
    ]
    outputs = ["y", "hidden"]
    if op == "LSTM":
        inputs += [normal(sides, rows, width, seed=1), *[normal(sides, 3 * width)] * peepholes]
        outputs += ["memory"]
    return inputs, outputs, {"direction": direction, "hidden_size": width}


def activations(*names, alpha=(), beta=()):
    lists = {"activations": names, "activation_alpha": alpha, "activation_beta": beta}
    return {key: list(items) for key, items in lists.items() if items}


BOTH = {"direction": "bidirectional"}
VARIANTS = {
    "rnn": ("RNN", BOTH, {}),
    "rnn-clip": ("RNN", {"direction": "reverse"}, {"clip": 0.7}),
    "rnn-mixed": ("RNN", BOTH, activations("Relu", "Softsign")),
    "gru": ("GRU", BOTH, {}),
    "gru-wide": ("GRU", {"width": 213}, {}),
    "gru-linear": ("GRU", {"direction": "reverse"}, {"linear_before_reset": 1}),
    "gru-clip": ("GRU", BOTH, {"clip": 0.7, "linear_before_reset": 1}),
    "gru-activations": (
        "GRU",
        BOTH,
        activations(
            "HardSigmoid", "Elu", "Sigmoid", "Affine", alpha=(0.3, 0.8, 0.5), beta=(0.4, 0.1)
        ),
    ),
    "lstm": ("LSTM", BOTH, {}),
    "lstm-wide": ("LSTM", {"width": 187, "lengths": (4,)}, {}),
    "lstm-peepholes": ("LSTM", BOTH | {"peepholes": True}, {"clip": 0.9}),
    "lstm-coupled": ("LSTM", {}, {"input_forget": 1}),
    "lstm-activations": (
        "LSTM",
        BOTH,
        activations(
            *("Sigmoid", "LeakyRelu", "ScaledTanh", "Sigmoid", "ThresholdedRelu", "Softplus"),
            alpha=(0.2, 0.7, 0.3),
            beta=(1.3,),
        ),
    ),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_attributes_match_onnxruntime_and_finite_differences(name):
    op, shape, extra = VARIANTS[name]
    inputs, outputs, attributes = layer(op, **shape)
    assert_node_matches_onnxruntime(op, inputs, outputs, **attributes, **extra)
    assert_node_gradients(op, inputs, outputs, **attributes, **extra)


def test_layout_puts_the_batch_first():
    inputs, outputs, attributes = layer("LSTM", "bidirectional")
    y, *last = run_node("LSTM", inputs, outputs, **attributes)
    swapped = [x.swapaxes(0, 1) if i in (0, 5, 6) else x for i, x in enumerate(inputs)]
    expected = [np.moveaxis(y, 2, 0), *(state.swapaxes(0, 1) for state in last)]
    results = run_node("LSTM", swapped, outputs, layout=1, **attributes)
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, wanted)


@pytest.mark.parametrize("op", GATES)
def test_padding_reaches_neither_outputs_nor_gradients(op):
    inputs, outputs, attributes = layer(op, "bidirectional", lengths=(4, 0, 2))
    inputs[0][:, 1] = inputs[0][2:, 2] = np.nan
    y, hidden, *_ = run_node(op, inputs, outputs, **attributes)
    assert not y[:, :, 1].any()
    np.testing.assert_array_equal(hidden[:, 1], inputs[5][:, 1])
    assert_node_gradients(op, inputs, outputs, **attributes)


@pytest.mark.parametrize("extra", [{}, {"clip": 1.0}], ids=["kernel", "unrolled"])
def test_no_steps_leave_the_initial_state(extra):
    inputs, outputs, attributes = layer("GRU", "bidirectional", lengths=(0, 0))
    inputs[0] = inputs[0][:0]
    y, hidden = run_node("GRU", inputs, outputs, **attributes, **extra)
    assert y.shape == (0, 2, 2, 6)
    np.testing.assert_array_equal(hidden, inputs[5])
    assert_node_gradients("GRU", inputs, outputs, **attributes, **extra)


@pytest.mark.parametrize(
    ("lengths", "changed", "message"),
    [
        ((4, 5), {}, r"sequence length 5 at \[1\] is out of range"),
        ((-1, 2), {}, "sequence length -1"),
        ((4,), {"hidden_size": 7}, "hidden_size is 7"),
        ((4,), {"direction": "up"}, "the direction is 'up'"),
        ((4,), {"direction": "bidirectional"}, "needs input weights of shape"),
        ((4,), {"clip": -1.0}, "clip is -1"),
        ((4,), activations("Tanh"), "needs 3 activations"),
        ((4,), activations("Tanh", "Tanh", "Wave"), "activation 'Wave' is not supported"),
    ],
)
def test_bad_nodes_are_refused(lengths, changed, message):
    inputs, outputs, attributes = layer("LSTM", lengths=lengths)
    with pytest.raises(onnxtrain.Error, match=message):
        run_node("LSTM", inputs, outputs, **attributes | changed)
