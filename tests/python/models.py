"""The PyTorch models that the tests and benchmarks export."""

import functools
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


def conv_block(inputs, outputs, kernel=1, stride=1, groups=1, activation=nn.Identity):
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation())


class SqueezeExcite(nn.Module):
    def __init__(self, width, squeezed, activation, gate):
        super().__init__()
        self.fc1, self.fc2 = nn.Conv2d(width, squeezed, 1), nn.Conv2d(squeezed, width, 1)
        self.activation, self.gate = activation(), gate()

    def forward(self, x):
        pooled = nn.functional.adaptive_avg_pool2d(x, 1)
        return x * self.gate(self.fc2(self.activation(self.fc1(pooled))))


class InvertedResidual(nn.Module):
    def __init__(self, inputs, wide, outputs, kernel, stride, activation, gate):
        super().__init__()
        self.expand = (
            conv_block(inputs, wide, activation=activation) if wide != inputs else nn.Identity()
        )
        self.depthwise = conv_block(wide, wide, kernel, stride, wide, activation)
        self.excite = SqueezeExcite(wide, inputs // 4, activation, gate) if gate else nn.Identity()
        self.project = conv_block(wide, outputs)
        self.skips = inputs == outputs and stride == 1

    def forward(self, x):
        y = self.project(self.excite(self.depthwise(self.expand(x))))
        return x + y if self.skips else y


# Each stage's expansion, channels, blocks, stride and kernel.
MOBILENET_V2_STAGES = (
    (1, 16, 1, 1, 3),
    (6, 24, 2, 2, 3),
    (6, 32, 3, 2, 3),
    (6, 64, 4, 2, 3),
    (6, 96, 3, 1, 3),
    (6, 160, 3, 2, 3),
    (6, 320, 1, 1, 3),
)


class MobileNet(nn.Module):
    """MobileNetV2 by default. `gate` adds squeeze-and-excitation, as its successors have."""

    def __init__(self, stages=MOBILENET_V2_STAGES, activation=nn.ReLU6, gate=None, classes=10):
        super().__init__()
        activation = functools.partial(activation, inplace=True)
        width, blocks = 32, []
        self.stem = conv_block(3, width, 3, 2, activation=activation)
        for expansion, outputs, count, first_stride, kernel in stages:
            for stride in [first_stride] + [1] * (count - 1):
                sizes = width, expansion * width, outputs, kernel, stride
                blocks.append(InvertedResidual(*sizes, activation, gate))
                width = outputs
        self.blocks = nn.Sequential(*blocks)
        self.top = conv_block(width, 1280, activation=activation)
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(1280, classes)

    def forward(self, x):
        return self.fc(torch.flatten(self.avgpool(self.top(self.blocks(self.stem(x)))), 1))


class Tagger(nn.Module):
    """Two recurrent layers that label each token."""

    def __init__(self, cell, vocabulary, embedded, hidden, tags, bidirectional=False):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, embedded)
        self.rnn = cell(embedded, hidden, 2, batch_first=True, bidirectional=bidirectional)
        self.head = nn.Linear(2 * hidden if bidirectional else hidden, tags)

    def forward(self, input_ids):
        return self.head(self.rnn(self.embedding(input_ids))[0])


class BertClassifier(nn.Module):
    """Hugging Face's BERT, taking ids and a mask and giving logits."""

    def __init__(self, dropout=0.0, **sizes):
        import transformers  # Slow to import, and few models need it.

        super().__init__()
        config = transformers.BertConfig(
            hidden_dropout_prob=dropout, attention_probs_dropout_prob=dropout, **sizes
        )
        self.model = transformers.BertForSequenceClassification(config)

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask).logits


class Lora(nn.Module):
    """Both factors start random, so that both have a gradient in the first step."""

    def __init__(self, base, rank):
        super().__init__()
        self.base_layer = base
        self.lora_A = nn.Linear(base.in_features, rank, bias=False)
        self.lora_B = nn.Linear(rank, base.out_features, bias=False)
        nn.init.normal_(self.lora_B.weight, std=0.02)

    def forward(self, x):
        return self.base_layer(x) + self.lora_B(self.lora_A(x)) * 2.0


class Llama(nn.Module):
    """Hugging Face's Llama with tied embeddings. With a `rank`, only adapters on q and v train."""

    def __init__(self, rank=None, **sizes):
        import transformers

        super().__init__()
        config = transformers.LlamaConfig(tie_word_embeddings=True, use_cache=False, **sizes)
        self.model = transformers.LlamaForCausalLM(config)
        if rank:
            self.model.requires_grad_(False)
            for attention in (layer.self_attn for layer in self.model.model.layers):
                attention.q_proj = Lora(attention.q_proj, rank)
                attention.v_proj = Lora(attention.v_proj, rank)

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
