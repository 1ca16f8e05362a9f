"""The op families that ops.py times, each as a small PyTorch module at a realistic size."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn


class Applied(nn.Module):
    """An op on trainable operands, so that the step also takes its inputs' gradients."""

    def __init__(self, op: Callable[..., torch.Tensor], operands: list[torch.Tensor]) -> None:
        super().__init__()
        self.op = op
        self.operands = nn.ParameterList(operands)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.op(x, *self.operands)


@dataclass(frozen=True)
class Case:
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]  # Of the input.
    layout: str  # "image" is [batch, channels, ...], "rows" ends in its features, "ids" is int64.


def image(build: Callable[[], nn.Module], *shape: int) -> Case:
    return Case(build, shape, "image")


def rows(build: Callable[[], nn.Module], *shape: int) -> Case:
    return Case(build, shape, "rows")


def op(function: Callable[..., torch.Tensor], *shapes: tuple[int, ...]) -> Callable[[], nn.Module]:
    return lambda: Applied(function, [torch.randn(shape) for shape in shapes])


class Sequence(nn.Module):
    """A recurrent layer without its final state."""

    def __init__(self, layer: type[nn.RNNBase], **options: bool) -> None:
        super().__init__()
        self.layer = layer(128, 256, batch_first=True, **options)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layer(x)[0]


def spread(limit: int, *shape: int) -> torch.Tensor:
    return torch.randint(0, limit, shape, generator=torch.Generator().manual_seed(0))


def warp(x: torch.Tensor, theta: torch.Tensor) -> torch.Tensor:
    grid = F.affine_grid(torch.eye(2, 3) + theta / 10, list(x.shape), align_corners=False)
    return F.grid_sample(x, grid, align_corners=False)


def attend(causal: bool) -> Callable[[], nn.Module]:
    return op(
        lambda x, k, v: F.scaled_dot_product_attention(x, x * k, x * v, is_causal=causal),
        (64,),
        (64,),
    )


RMS_EPSILON = 1e-6
TOKENS = (8, 256, 768)
FEATURES = (8, 64, 56, 56)
COLUMNS = spread(768, *TOKENS[:2], 256)
POSITIONS = spread(256, 256)

CASES = {
    "power": rows(op(lambda x: (x * x + 1) ** 0.3), *TOKENS),
    "arithmetic": rows(op(lambda x, a, b: (x * a + b) / (x * x + 1), (768,), (768,)), *TOKENS),
    "relu": rows(nn.ReLU, *TOKENS),
    "gelu": rows(nn.GELU, *TOKENS),
    "gelu, tanh": rows(lambda: nn.GELU("tanh"), *TOKENS),
    "silu": rows(nn.SiLU, *TOKENS),
    "tanh": rows(nn.Tanh, *TOKENS),
    "elu": rows(nn.ELU, *TOKENS),
    "leaky relu": rows(nn.LeakyReLU, *TOKENS),
    "hardswish": image(nn.Hardswish, *FEATURES),
    "relu6": image(nn.ReLU6, *FEATURES),
    "prelu": image(lambda: nn.PReLU(64), *FEATURES),
    "channel gate": image(op(lambda x: x * x.mean((2, 3), keepdim=True).sigmoid()), *FEATURES),
    "sum, last axis": rows(op(lambda x: x.sum(-1, keepdim=True)), *TOKENS),
    "mean, middle axis": rows(op(lambda x: x.mean(1)), *TOKENS),
    "max, middle axis": rows(op(lambda x: x.amax(1)), *TOKENS),
    "max, first axis": rows(op(lambda x: x.amax(0)), 2048, 768),
    "product": rows(op(lambda x: (1 + x / 100).prod(-1, keepdim=True)), *TOKENS),
    "variance": rows(op(lambda x: x.var(-1, keepdim=True)), *TOKENS),
    "logsumexp": rows(op(lambda x: x.logsumexp(-1, keepdim=True)), *TOKENS),
    "softmax": rows(lambda: nn.Softmax(-1), *TOKENS),
    "softmax, channels": image(lambda: nn.Softmax(1), 8, 21, 96, 96),
    "log softmax": rows(lambda: nn.LogSoftmax(-1), *TOKENS),
    "layer norm": rows(lambda: nn.LayerNorm(768), *TOKENS),
    "rms norm": rows(lambda: nn.RMSNorm(768, RMS_EPSILON), *TOKENS),
    "batch norm": image(lambda: nn.BatchNorm2d(64), *FEATURES),
    "group norm": image(lambda: nn.GroupNorm(32, 128), 4, 128, 64, 64),
    "instance norm": image(lambda: nn.InstanceNorm2d(64, affine=True), *FEATURES),
    "l2 normalize": rows(op(lambda x: F.normalize(x, dim=-1)), *TOKENS),
    "matmul": rows(lambda: nn.Linear(768, 768), 8, 128, 768),
    "matmul, batched": rows(op(lambda x, w: x @ w, (48, 64, 128)), 48, 128, 64),
    "einsum": rows(
        op(lambda x, w: torch.einsum("bqhd,hde->bqhe", x, w), (12, 64, 64)), 8, 256, 12, 64
    ),
    "conv 3x3": image(lambda: nn.Conv2d(64, 64, 3, padding=1), 8, 64, 28, 28),
    "conv 3x3, stride 2": image(lambda: nn.Conv2d(64, 128, 3, 2, 1), 4, 64, 56, 56),
    "conv 3x3, dilated": image(lambda: nn.Conv2d(128, 128, 3, 1, 4, 4), 2, 128, 32, 32),
    "conv 1x1": image(lambda: nn.Conv2d(144, 24, 1), 8, 144, 56, 56),
    "conv, 3 channels in": image(lambda: nn.Conv2d(3, 64, 7, 2, 3), 4, 3, 128, 128),
    "conv, 1 channel in": image(lambda: nn.Conv2d(1, 32, 3, padding=1), 64, 1, 28, 28),
    "conv, 3 channels out": image(lambda: nn.Conv2d(64, 3, 3, padding=1), 4, 64, 64, 64),
    "conv, patches": image(lambda: nn.Conv2d(3, 384, 16, 16), 4, 3, 224, 224),
    "conv, depthwise 3x3": image(lambda: nn.Conv2d(144, 144, 3, 1, 1, groups=144), 4, 144, 56, 56),
    "conv, depthwise stride 2": image(
        lambda: nn.Conv2d(96, 96, 3, 2, 1, groups=96), 2, 96, 112, 112
    ),
    "conv, depthwise 7x7": image(lambda: nn.Conv2d(384, 384, 7, 1, 3, groups=384), 8, 384, 14, 14),
    "conv, groups of 4": image(lambda: nn.Conv2d(128, 128, 3, 1, 1, groups=32), 2, 128, 56, 56),
    "conv, groups of 16": image(lambda: nn.Conv2d(512, 512, 3, 1, 1, groups=32), 8, 512, 14, 14),
    "conv, groups of 32": image(lambda: nn.Conv2d(256, 256, 3, 1, 1, groups=8), 4, 256, 28, 28),
    "conv, transposed": image(lambda: nn.ConvTranspose2d(128, 64, 4, 2, 1), 8, 128, 16, 16),
    "conv 1-D": image(lambda: nn.Conv1d(128, 128, 5, padding=2), 4, 128, 1000),
    "conv 1-D, waveform": image(lambda: nn.Conv1d(1, 256, 10, 5), 2, 1, 16000),
    "conv 1-D, depthwise": image(
        lambda: nn.Conv1d(256, 256, 31, padding=15, groups=256), 8, 256, 400
    ),
    "conv 3-D": image(lambda: nn.Conv3d(32, 32, 3, padding=1), 2, 32, 16, 16, 16),
    "max pool": image(lambda: nn.MaxPool2d(3, 2, 1), *FEATURES),
    "max pool, 6 channels": image(lambda: nn.MaxPool2d(2), 256, 6, 28, 28),
    "average pool": image(lambda: nn.AvgPool2d(3, 1, 1), *FEATURES),
    "global average pool": image(lambda: nn.AdaptiveAvgPool2d(1), 16, 512, 14, 14),
    "resize, nearest": image(lambda: nn.Upsample(scale_factor=2), 8, 64, 32, 32),
    "resize, linear": image(lambda: nn.Upsample(scale_factor=2, mode="bilinear"), 8, 64, 32, 32),
    "resize, cubic": image(lambda: nn.Upsample((224, 224), mode="bicubic"), 8, 3, 96, 96),
    "pixel shuffle": image(lambda: nn.PixelShuffle(2), 4, 256, 40, 40),
    "grid sample": image(op(warp, (4, 2, 3)), 4, 64, 64, 64),
    "grid sample, 3 channels": image(op(warp, (8, 2, 3)), 8, 3, 128, 128),
    "embedding": Case(lambda: nn.Embedding(8000, 384), (16, 256), "ids"),
    "index select": rows(op(lambda x: x.index_select(1, POSITIONS)), *TOKENS),
    "gather elements": rows(op(lambda x: x.gather(2, COLUMNS)), *TOKENS),
    "scatter add": rows(op(lambda x: x.scatter_add(2, COLUMNS, x[..., :256])), *TOKENS),
    "concat": image(op(lambda x: torch.cat([x, x.relu()], 1)), *FEATURES),
    "split": rows(op(lambda x: torch.mul(*x.chunk(2, -1))), *TOKENS),
    "pad": image(lambda: nn.ZeroPad2d(2), *FEATURES),
    "pad, reflect": image(lambda: nn.ReflectionPad2d(2), *FEATURES),
    "transpose": rows(op(lambda x: x.transpose(1, 2).reshape(8, -1, 512)), *TOKENS),
    "top k": rows(op(lambda x: x.topk(8)[0]), *TOKENS),
    "cumsum": rows(op(lambda x: x.cumsum(-1)), *TOKENS),
    "rnn": rows(lambda: Sequence(nn.RNN), 32, 64, 128),
    "gru": rows(lambda: Sequence(nn.GRU), 32, 64, 128),
    "lstm": rows(lambda: Sequence(nn.LSTM), 32, 64, 128),
    "lstm, both directions": rows(lambda: Sequence(nn.LSTM, bidirectional=True), 16, 64, 128),
    "attention": rows(attend(causal=False), 4, 12, 256, 64),
    "attention, causal": rows(attend(causal=True), 2, 8, 512, 64),
}
