"""Models and shapes beyond the seven workloads, which show whether their speed carries over."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from wide_models import (
    EFFICIENTNET_B0_STAGES,
    MOBILENET_V3_STAGES,
    VisionTransformer,
    plain_cnn,
    unet,
)
from workloads import (
    MASKED_TEXT,
    ROWS,
    WORKLOADS,
    Batch,
    Workload,
    features,
    minilm,
    models,
    next_tokens,
    sentences,
    smollm2,
    tagged_tokens,
    tagger,
)


def like(name: str, **changes: Any) -> Workload:
    return replace(WORKLOADS[name], **changes)


def classifier(build: Callable[[], nn.Module], *shape: int) -> Workload:
    return Workload(build, features(*shape), ROWS)


def bert(rows: int, length: int, **sizes: int) -> Workload:
    return like("minilm", build=partial(minilm, **sizes), make_batch=sentences(rows, length))


def recurrent(rows: int, length: int, **options: Any) -> Workload:
    return like("lstm", build=partial(tagger, **options), make_batch=tagged_tokens(rows, length))


def llama(rows: int, length: int, layers: int, rank: int | None = None) -> Workload:
    """SmolLM2's layers, but fewer of them and a smaller vocabulary."""
    vocabulary = 4096
    build = partial(smollm2, rank=rank, num_hidden_layers=layers, vocab_size=vocabulary)
    batch = next_tokens(rows, length, vocabulary)
    return Workload(build, batch, MASKED_TEXT, trainable="*lora*" if rank else None)


def segmented_images() -> Batch:
    return torch.randn(4, 3, 128, 128), torch.randint(0, 5, (4, 128, 128))


def exported(workload: Workload, **options: Any) -> Workload:
    return replace(workload, export_options=options)


WIDTHS = {
    "mlp-wide": classifier(partial(models.mlp, 1024, 2048, 2048, 10), 256, 1024),
    "mlp-narrow": classifier(partial(models.mlp, 20, 32, 32, 32, 10), 1024, 20),
    "resnet18-narrow": classifier(partial(models.ResNet18, width=16), 16, 3, 128, 128),
    "resnet18-small-images": classifier(models.ResNet18, 64, 3, 32, 32),
    "bert-wide": bert(4, 128, num_hidden_layers=2, hidden_size=768, intermediate_size=3072),
    "bert-narrow": bert(16, 64, hidden_size=128, num_attention_heads=2, intermediate_size=512),
    "lstm-wide": recurrent(32, 32, embedded=512, hidden=768),
    "lstm-narrow": recurrent(32, 64, embedded=32, hidden=48),
}
ODD_SIZES = {
    "mlp-odd": classifier(partial(models.mlp, 777, 501, 253, 11), 61, 777),
    "resnet18-odd": classifier(partial(models.ResNet18, width=37), 7, 3, 101, 123),
    "mobilenet_v2-odd": classifier(models.MobileNet, 5, 3, 151, 173),
    "bert-odd": bert(7, 77, num_hidden_layers=4, hidden_size=312, intermediate_size=1200),
    "lstm-odd": recurrent(13, 51, embedded=100, hidden=203),
}
BATCH_OF_ONE = {
    "mlp-batch-1": like("mlp", make_batch=features(1, 784)),
    "resnet18-batch-1": like("resnet18", make_batch=features(1, 3, 224, 224)),
    "mobilenet_v2-batch-1": like("mobilenet_v2", make_batch=features(1, 3, 224, 224)),
    "minilm-batch-1": bert(1, 128),
    "lstm-batch-1": recurrent(1, 64),
}
CONVOLUTIONS = {
    "lenet": classifier(partial(plain_cnn, (1, 6, 16), 5, pools=True), 64, 1, 28, 28),
    "cnn-5x5": classifier(partial(plain_cnn, (3, 32, 64, 128), 5, pools=True), 16, 3, 64, 64),
    "cnn-strided": classifier(
        partial(plain_cnn, (3, 64, 128, 256), 3, pools=False), 16, 3, 128, 128
    ),
    "cnn-5x5-strided": classifier(
        partial(plain_cnn, (3, 64, 128, 256), 5, pools=False), 16, 3, 64, 64
    ),
    "mobilenet_v3": classifier(
        partial(models.MobileNet, MOBILENET_V3_STAGES, nn.Hardswish, nn.Hardsigmoid), 8, 3, 160, 160
    ),
    "efficientnet": classifier(
        partial(models.MobileNet, EFFICIENTNET_B0_STAGES, nn.SiLU, nn.Sigmoid), 8, 3, 160, 160
    ),
    "unet": Workload(partial(unet, width=16, classes=5), segmented_images, ROWS),
}
VIT_TINY = {"hidden_size": 192, "num_attention_heads": 3, "intermediate_size": 768}
SEQUENCES = {
    "bert-long": bert(1, 1024, num_hidden_layers=2, max_position_embeddings=1024),
    "lora-long": llama(1, 2048, layers=2, rank=8),
    "lstm-long": recurrent(4, 1000),
    "lstm-both-directions": recurrent(32, 64, bidirectional=True),
    "gru": recurrent(32, 64, cell=nn.GRU),
    "llama": llama(2, 128, layers=4),
    "vit": classifier(partial(VisionTransformer, **VIT_TINY), 4, 3, 224, 224),
}
FROZEN_BACKBONES = {
    "resnet18-frozen": like("resnet18", trainable="fc.*"),
    "mobilenet_v2-frozen": like("mobilenet_v2", trainable="fc.*"),
    "minilm-frozen": like("minilm", trainable="*classifier*"),
}
EVALUATION = {
    f"{name}-eval": like(name, evaluates=True, dropout=0)
    for name in ("mlp", "resnet18", "mobilenet_v2", "minilm", "lstm")
} | {"lora-eval": replace(llama(2, 256, layers=4, rank=8), evaluates=True)}

# Dynamo's optimizer removes BatchNorm and the dropout of attention, which changes what is trained.
# So resnet18 has no optimized form, and this BERT has no dropout.
SMALL_BERT = replace(bert(8, 128, num_hidden_layers=2), dropout=0)
SMALL_LORA = llama(2, 256, layers=4, rank=8)
DYNAMO = {"exporter": "dynamo", "optimize": False}
DYNAMO_OPTIMIZED = {"exporter": "dynamo", "optimize": True}
EXPORTERS = {
    "resnet18-dynamo": exported(WORKLOADS["resnet18"], **DYNAMO),
    "resnet18-opset-11": exported(WORKLOADS["resnet18"], opset_version=11),
    "mobilenet_v2-dynamo": exported(WORKLOADS["mobilenet_v2"], **DYNAMO),
    "mobilenet_v3-opset-11": exported(CONVOLUTIONS["mobilenet_v3"], opset_version=11),
    "lstm-dynamo": exported(WORKLOADS["lstm"], **DYNAMO),
} | {
    f"{name}-{exporter}": exported(workload, **options)
    for name, workload in {"bert": SMALL_BERT, "lora": SMALL_LORA}.items()
    for exporter, options in {
        "legacy": {},
        "opset-14": {"opset_version": 14},
        "dynamo": DYNAMO,
        "dynamo-optimized": DYNAMO_OPTIMIZED,
    }.items()
}

WIDE_WORKLOADS = (
    WIDTHS
    | ODD_SIZES
    | BATCH_OF_ONE
    | CONVOLUTIONS
    | SEQUENCES
    | FROZEN_BACKBONES
    | EVALUATION
    | EXPORTERS
)
ALL_WORKLOADS = WORKLOADS | WIDE_WORKLOADS
