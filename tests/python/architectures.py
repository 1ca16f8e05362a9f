"""Tiny versions of the architectures that people export, each with batches of two shapes."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers
from torch import nn
from torch.nn import functional

import models

CLASSES = 5
VOCABULARY = 60


class Net(nn.Module):
    """A module from a function of itself and its input, and from its members."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            is_buffer = type(member) is torch.Tensor
            self.register_buffer(name, member) if is_buffer else setattr(self, name, member)

    def forward(self, x):
        return self.function(self, x)


def conv_block(inputs, outputs, kernel=1, stride=1, groups=1, activation=nn.Identity):
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation())


class SqueezeExcite(nn.Module):
    def __init__(self, width, activation, gate):
        super().__init__()
        self.fc1, self.fc2 = nn.Conv2d(width, 4, 1), nn.Conv2d(4, width, 1)
        self.activation, self.gate = activation(), gate()

    def forward(self, x):
        pooled = functional.adaptive_avg_pool2d(x, 1)
        return x * self.gate(self.fc2(self.activation(self.fc1(pooled))))


class InvertedResidual(nn.Module):
    def __init__(self, inputs, outputs, kernel, stride, activation, gate):
        super().__init__()
        wide = 3 * inputs
        self.block = nn.Sequential(
            conv_block(inputs, wide, activation=activation),
            conv_block(wide, wide, kernel, stride, wide, activation),
            SqueezeExcite(wide, activation, gate) if gate else nn.Identity(),
            conv_block(wide, outputs),
        )
        self.skips = inputs == outputs and stride == 1

    def forward(self, x):
        return x + self.block(x) if self.skips else self.block(x)


def mobile_net(activation, kernel, gate=None):
    return nn.Sequential(
        conv_block(3, 8, 3, 2, activation=activation),
        InvertedResidual(8, 8, 3, 1, activation, gate),
        InvertedResidual(8, 12, kernel, 2, activation, gate),
        conv_block(12, 20, activation=activation),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(20, CLASSES)),
    )


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def block(inputs, outputs):
            conv = nn.Conv2d(inputs, outputs, 3, padding=1)
            return nn.Sequential(conv, nn.GroupNorm(2, outputs), nn.PReLU())

        self.top, self.middle, self.bottom = block(3, 4), block(4, 8), block(8, 8)
        self.up = nn.ConvTranspose2d(8, 8, 2, 2)
        self.merge_middle, self.merge_top = block(16, 4), block(8, 4)
        self.head = nn.Conv2d(4, CLASSES, 1)

    def forward(self, x):
        top = self.top(x)
        middle = self.middle(functional.max_pool2d(top, 2))
        bottom = self.bottom(functional.avg_pool2d(middle, 2))
        middle = self.merge_middle(torch.cat([self.up(bottom), middle], 1))
        middle = functional.interpolate(middle, scale_factor=2.0, mode="bilinear")
        return self.head(self.merge_top(torch.cat([middle, top], 1)))


class Logits(nn.Module):
    """A Hugging Face model that takes these inputs in order and gives only its logits."""

    def __init__(self, model, *names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, first, second=None, third=None):
        return self.model(**dict(zip(self.names, (first, second, third), strict=False))).logits


SIZES = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"intermediate_size": 40}


def convnext():
    config = transformers.ConvNextConfig(
        num_stages=2, hidden_sizes=[8, 12], depths=[2, 1], num_labels=CLASSES
    )
    return Logits(transformers.ConvNextForImageClassification(config), "pixel_values")


def vit():
    config = transformers.ViTConfig(image_size=16, patch_size=4, num_labels=CLASSES, **SIZES)
    return Logits(transformers.ViTForImageClassification(config), "pixel_values")


def bert():
    return models.BertClassifier(vocab_size=VOCABULARY, num_labels=CLASSES, **SIZES)


def distilbert():
    config = transformers.DistilBertConfig(
        vocab_size=VOCABULARY, hidden_dim=40, num_labels=CLASSES, dim=24, n_layers=2, n_heads=4
    )
    config.dropout = config.attention_dropout = config.seq_classif_dropout = 0.0
    model = transformers.DistilBertForSequenceClassification(config)
    return Logits(model, "input_ids", "attention_mask")


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY, n_positions=32, n_embd=24, n_layer=2, n_head=4, use_cache=False
    )
    config.resid_pdrop = config.embd_pdrop = config.attn_pdrop = 0.0
    return Logits(transformers.GPT2LMHeadModel(config), "input_ids", "attention_mask")


def llama():
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        use_cache=False,
        **SIZES,
    )
    return Logits(transformers.LlamaForCausalLM(config), "input_ids", "attention_mask")


class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base_layer = base
        self.lora_A = nn.Linear(base.in_features, 4, bias=False)
        self.lora_B = nn.Linear(4, base.out_features, bias=False)
        nn.init.zeros_(self.lora_B.weight)

    def forward(self, x):
        return self.base_layer(x) + self.lora_B(self.lora_A(x)) * 2.0


def llama_with_lora():
    module = llama().requires_grad_(False)
    for layer in module.model.model.layers:
        attention = layer.self_attn
        attention.q_proj, attention.v_proj = Lora(attention.q_proj), Lora(attention.v_proj)
    return module


def t5():
    config = transformers.T5Config(
        vocab_size=VOCABULARY, d_model=24, d_kv=6, d_ff=40, num_layers=1, num_heads=4
    )
    config.dropout_rate, config.use_cache, config._attn_implementation = 0.0, False, "eager"
    model = transformers.T5ForConditionalGeneration(config)
    return Logits(model, "input_ids", "attention_mask", "decoder_input_ids")


def whisper():
    config = transformers.WhisperConfig(
        vocab_size=VOCABULARY,
        num_mel_bins=8,
        d_model=24,
        max_source_positions=10,
        max_target_positions=32,
        use_cache=False,
        **{f"{part}_token_id": 0 for part in ("pad", "bos", "eos", "decoder_start")},
        **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
        **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
        **{f"{side}_ffn_dim": 40 for side in ("encoder", "decoder")},
    )
    model = transformers.WhisperForConditionalGeneration(config)
    return Logits(model, "input_features", "decoder_input_ids", "decoder_attention_mask")


class Tagger(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 10)
        self.rnn = cell(10, 7, num_layers=2, bidirectional=True, batch_first=True)
        self.head = nn.Linear(14, CLASSES)

    def forward(self, input_ids):
        return self.head(self.rnn(self.embedding(input_ids))[0])


class KeywordSpotter(nn.Module):
    """Convolutions and a GRU over a spectrogram, ending in LogSoftmax."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(8, 12, 5, stride=2)
        self.norm = nn.BatchNorm1d(12)
        self.dilated = nn.Conv1d(12, 12, 3, dilation=2, groups=4)
        self.gru = nn.GRU(12, 9, batch_first=True)
        self.head = nn.Linear(9, CLASSES)

    def forward(self, spectrogram):
        x = self.norm(self.conv(torch.log(spectrogram.abs() + 1e-3))).relu()
        x = self.dilated(functional.pad(x, (4, 0))).relu()
        return self.head(self.gru(x.transpose(1, 2))[1][0]).log_softmax(-1)


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.user = nn.Embedding(VOCABULARY, 8)
        self.history = nn.EmbeddingBag(VOCABULARY, 8)
        self.mlp = models.mlp(16, 12, CLASSES)
        self.temperature = nn.Parameter(torch.tensor(0.7))

    def forward(self, user, history):
        both = torch.cat([functional.normalize(self.user(user)), self.history(history)], 1)
        return self.mlp(both) / self.temperature


# Each of these gives a model's inputs, for shape 0 or 1.
def features(size):
    return (torch.randn(5 + 14 * size, 37),)


def images(size):
    return (torch.randn(4 + size, 3, 36 + 4 * size, 40 + 8 * size),)


def square_images(size):
    return (torch.randn(3 + size, 3, 16, 16),)


def tokens(size):
    return (torch.randint(1, VOCABULARY, (3 + size, 7 + 4 * size)),)


def padded_tokens(size):
    (ids,) = tokens(size)
    lengths = torch.randint(2, ids.shape[1], (len(ids), 1))
    mask = (torch.arange(ids.shape[1]) < lengths).long()
    return ids * mask, mask


def left_padded_tokens(size):
    return tuple(array.flip(1) for array in padded_tokens(size))


def token_pairs(size):
    return *padded_tokens(size), torch.randint(1, VOCABULARY, (3 + size, 5 + size))


def speech_and_tokens(size):
    return torch.randn(3 + size, 8, 20), *padded_tokens(size)


def spectrograms(size):
    return (torch.randn(4 + size, 8, 17 + 6 * size),)


def users(size):
    (history,) = tokens(size)
    return torch.randint(0, VOCABULARY, (len(history),)), history


@dataclass(frozen=True)
class Architecture:
    build: Callable[[], nn.Module]
    inputs: Callable[[int], tuple]
    axes: dict[str, dict[int, str]]  # The dynamic axes of each input.
    dynamo_fixes_length: bool = False  # It cannot export the last axis as dynamic.


ROWS = {0: "batch"}
TEXT = {0: "batch", 1: "length"}
IMAGE = {"x": {0: "batch", 2: "height", 3: "width"}}
MASKED_TEXT = {"input_ids": TEXT, "attention_mask": TEXT}

ARCHITECTURES = {
    "mlp": Architecture(lambda: models.mlp(37, 70, 33, CLASSES), features, {"x": ROWS}),
    "resnet18": Architecture(lambda: models.ResNet18(CLASSES, width=4), images, IMAGE),
    "mobilenet_v2": Architecture(lambda: mobile_net(nn.ReLU6, 3), images, IMAGE),
    "mobilenet_v3": Architecture(
        lambda: mobile_net(nn.Hardswish, 5, nn.Hardsigmoid), images, IMAGE
    ),
    "efficientnet": Architecture(lambda: mobile_net(nn.SiLU, 5, nn.Sigmoid), images, IMAGE),
    "convnext": Architecture(convnext, images, IMAGE),
    "unet": Architecture(UNet, images, IMAGE),
    "vit": Architecture(vit, square_images, {"x": ROWS}),
    "bert": Architecture(bert, padded_tokens, MASKED_TEXT),
    "distilbert": Architecture(distilbert, padded_tokens, MASKED_TEXT),
    "gpt2": Architecture(gpt2, padded_tokens, MASKED_TEXT),
    "llama": Architecture(llama, left_padded_tokens, MASKED_TEXT),
    "llama_lora": Architecture(llama_with_lora, padded_tokens, MASKED_TEXT),
    "t5": Architecture(
        t5, token_pairs, MASKED_TEXT | {"decoder_input_ids": {0: "batch", 1: "decoded"}}
    ),
    "whisper": Architecture(
        whisper,
        speech_and_tokens,
        {"input_features": ROWS, "decoder_input_ids": TEXT, "decoder_attention_mask": TEXT},
    ),
    "lstm": Architecture(lambda: Tagger(nn.LSTM), tokens, {"input_ids": TEXT}),
    "gru": Architecture(lambda: Tagger(nn.GRU), tokens, {"input_ids": TEXT}),
    "keyword_spotter": Architecture(
        KeywordSpotter, spectrograms, {"x": {0: "batch", 2: "time"}}, dynamo_fixes_length=True
    ),
    "recommender": Architecture(Recommender, users, {"user": ROWS, "history": TEXT}),
}


def loss_of(logits, labels):
    classes = 1 if logits.ndim == 4 else -1
    return functional.cross_entropy(logits.movedim(classes, 1), labels)


def batch_for(name, module, size):
    inputs = ARCHITECTURES[name].inputs(size)
    logits = copy.deepcopy(module)(*inputs)
    logits = logits.movedim(1, -1) if logits.ndim == 4 else logits
    labels = torch.randint(0, logits.shape[-1], logits.shape[:-1])
    # PyTorch and its exporters disagree on what a fully masked position attends to.
    is_left_padded = ARCHITECTURES[name].inputs is left_padded_tokens
    return *inputs, labels.masked_fill(inputs[1] == 0, -100) if is_left_padded else labels
