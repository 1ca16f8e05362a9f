"""RNN, GRU and LSTM."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import models
import onnxtrain
from support import assert_gradients_match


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
