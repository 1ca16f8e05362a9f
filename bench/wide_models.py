"""The models that only the wide benchmark uses."""

import itertools

import torch
from torch import nn

from workloads import models

# Each stage's expansion, channels, blocks, stride and kernel.
MOBILENET_V3_STAGES = (
    (1, 16, 1, 1, 3),
    (4, 24, 2, 2, 3),
    (3, 40, 3, 2, 5),
    (3, 80, 4, 2, 3),
    (6, 112, 2, 1, 3),
    (6, 160, 3, 2, 5),
)
EFFICIENTNET_B0_STAGES = (
    (1, 16, 1, 1, 3),
    (6, 24, 2, 2, 3),
    (6, 40, 2, 2, 5),
    (6, 80, 3, 2, 3),
    (6, 112, 3, 1, 5),
    (6, 192, 4, 2, 5),
    (6, 320, 1, 1, 3),
)


def plain_cnn(widths: tuple[int, ...], kernel: int, pools: bool) -> nn.Module:
    """Convolutions with biases. Each halves the image, by pooling or else by its stride."""
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nn.Conv2d(inputs, outputs, kernel, 1 if pools else 2, kernel // 2), nn.ReLU()]
        layers += [nn.MaxPool2d(2)] if pools else []
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 10))


def double_conv(inputs: int, outputs: int) -> nn.Module:
    def relu() -> nn.Module:
        return nn.ReLU(inplace=True)

    return nn.Sequential(
        models.conv_block(inputs, outputs, 3, activation=relu),
        models.conv_block(outputs, outputs, 3, activation=relu),
    )


class UNetLevel(nn.Module):
    """One resolution of a U-Net, and all those below it."""

    def __init__(self, inputs: int, width: int, levels_below: int) -> None:
        super().__init__()
        self.encode = double_conv(inputs, width)
        self.below = UNetLevel(width, 2 * width, levels_below - 1) if levels_below else None
        if self.below:
            self.up = nn.ConvTranspose2d(2 * width, width, 2, 2)
            self.decode = double_conv(2 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.encode(x)
        if not self.below:
            return x
        risen = self.up(self.below(nn.functional.max_pool2d(x, 2)))
        return self.decode(torch.cat([x, risen], 1))


def unet(width: int, classes: int) -> nn.Module:
    return nn.Sequential(UNetLevel(3, width, levels_below=3), nn.Conv2d(width, classes, 1))


class VisionTransformer(nn.Module):
    """Hugging Face's ViT, giving logits."""

    def __init__(self, **sizes: int) -> None:
        import transformers  # Slow to import, and few models need it.

        super().__init__()
        config = transformers.ViTConfig(num_labels=10, **sizes)
        self.model = transformers.ViTForImageClassification(config)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(pixel_values=x).logits
