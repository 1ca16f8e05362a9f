"""The PyTorch models that the tests and benchmarks export."""

import itertools
import warnings

import torch
from torch import nn


def mlp(*widths):
    layers = []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


class ResidualBlock(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = nn.Identity()
        if stride != 1:
            projection = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
            self.downsample = nn.Sequential(projection, nn.BatchNorm2d(outputs))

    def forward(self, x):
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        y += self.downsample(x)
        return y.relu_()


class ResNet18(nn.Module):
    def __init__(self, classes=10, width=64):
        super().__init__()
        self.conv1 = nn.Conv2d(3, width, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        blocks = [ResidualBlock(width, width, 1), ResidualBlock(width, width, 1)]
        for wide in (2 * width, 4 * width, 8 * width):
            blocks += [ResidualBlock(wide // 2, wide, 2), ResidualBlock(wide, wide, 1)]
        self.blocks = nn.Sequential(*blocks)
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(8 * width, classes)

    def forward(self, x):
        x = self.maxpool(self.bn1(self.conv1(x)).relu_())
        return self.fc(torch.flatten(self.avgpool(self.blocks(x)), 1))


class BertClassifier(nn.Module):
    """Hugging Face's BERT, taking ids and a mask and giving logits."""

    def __init__(self, dropout=0.0, **sizes):
        import transformers  # Slow to import, and only this model needs it.

        super().__init__()
        config = transformers.BertConfig(
            hidden_dropout_prob=dropout, attention_probs_dropout_prob=dropout, **sizes
        )
        self.model = transformers.BertForSequenceClassification(config)

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask).logits


def export(model, inputs, path, axes, exporter="legacy", optimized=None, **options):
    """Writes `model` in its current mode. `axes` maps each input's name to its dynamic axes.

    For dynamo, `optimized` is where to write the model again after the exporter's optimizer.
    """
    options = {"input_names": list(axes), "output_names": ["logits"], "verbose": False, **options}
    if exporter == "legacy":
        training = torch.onnx.TrainingMode.PRESERVE
        options = {"training": training, "do_constant_folding": False, **options}
        options |= {"dynamo": False, "dynamic_axes": axes}
    else:
        options |= {"dynamo": True, "dynamic_shapes": tuple(axes.values())}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(model, tuple(inputs), str(path), **options)
        if optimized:
            program.optimize()
            program.save(optimized)
    return path
