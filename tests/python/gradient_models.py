"""Small PyTorch models for the tests of gradient graphs and artifacts."""

import torch
from torch import nn

import models


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(20, 8), nn.Embedding(12, 8)
        self.norm1, self.norm2 = nn.LayerNorm(8), nn.LayerNorm(8)
        self.qkv, self.mix = nn.Linear(8, 24), nn.Linear(8, 8)
        self.feed = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
        self.head = nn.Linear(8, 3)

    def forward(self, ids):
        rows, length = ids.shape
        x = self.tokens(ids) + self.positions.weight[:length]
        q, k, v = self.qkv(self.norm1(x)).reshape(rows, length, 3, 2, 4).permute(2, 0, 3, 1, 4)
        heads = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(heads.transpose(1, 2).reshape(rows, length, 8))
        return self.head((x + self.feed(self.norm2(x)))[:, -1])


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 4, batch_first=True, bidirectional=True)
        self.gru, self.head = nn.GRU(8, 5, batch_first=True), nn.Linear(5, 3)

    def forward(self, x):
        return self.head(self.gru(self.lstm(x)[0])[0].mean(1))


def cnn():
    return nn.Sequential(
        models.conv_block(3, 4, 3, activation=nn.ReLU),
        nn.MaxPool2d(3, 2, 1),
        models.conv_block(4, 8, 3, 2, groups=2, activation=nn.SiLU),
        nn.AvgPool2d(2, ceil_mode=True, count_include_pad=False),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8, 3),
    )


def beyond_ort():
    """ONNX Runtime Training has no CPU gradient for its middle layers."""
    return nn.Sequential(
        nn.ConvTranspose2d(3, 4, 3, 2, 1),
        nn.Softplus(),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        type("Atan", (nn.Module,), {"forward": lambda _, x: x.atan()})(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4, 3),
    )


def images(rows, length):
    return torch.randn(rows, 3, length + 2, 2 * length + 1)


IMAGE_AXES = {0: "batch", 2: "height", 3: "width"}
# Each entry: the module, an input of so many rows and such a length, and its dynamic axes.
MODELS = {
    "mlp": (lambda: models.mlp(5, 7, 3), lambda rows, _: torch.randn(rows, 5), {0: "batch"}),
    "cnn": (cnn, images, IMAGE_AXES),
    "transformer": (
        Transformer,
        lambda *shape: torch.randint(20, shape),
        {0: "batch", 1: "length"},
    ),
    "recurrent": (Recurrent, lambda *shape: torch.randn(*shape, 3), {0: "batch", 1: "length"}),
    "beyond_ort": (beyond_ort, images, IMAGE_AXES),
}


def exported(name, folder, **options):
    """The module, its file, and a function from rows and a length to inputs and labels."""
    build, make_input, axes = MODELS[name]
    torch.manual_seed(0)
    module = build().train()
    for parameter in module.parameters():  # Or the exporter would store equal ones once.
        parameter.data += torch.randn_like(parameter) * 0.1
    path = models.export(module, [make_input(2, 6)], folder / "model.onnx", {"x": axes}, **options)
    return module, path, lambda rows, length: (make_input(rows, length), torch.randint(3, (rows,)))
