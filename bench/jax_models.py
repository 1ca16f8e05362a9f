"""The seven workloads in plain JAX. They read the weights by their PyTorch names.

Images are channels-last, and matrices and kernels have their outputs last.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


@dataclass
class Scope:
    """The weights under one module's name, and what a forward pass shares."""

    weights: dict[str, Array]
    key: Array
    dropout_rate: float
    new_statistics: dict[str, Array] = field(default_factory=dict)
    prefix: str = ""

    def __truediv__(self, name: str | int) -> "Scope":
        shared = self.weights, self.key, self.dropout_rate, self.new_statistics
        return Scope(*shared, f"{self.prefix}{name}.")

    def __getitem__(self, name: str) -> Array:
        return self.weights[self.prefix + name]

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.weights

    def children(self) -> list["Scope"]:
        inner = (n.removeprefix(self.prefix) for n in self.weights if n.startswith(self.prefix))
        return [self / index for index in sorted({int(name.split(".")[0]) for name in inner})]


def linear(scope: Scope, x: Array) -> Array:
    y = x @ scope["weight"]
    return y + scope["bias"] if "bias" in scope else y


def dropout(scope: Scope, x: Array) -> Array:
    if not scope.dropout_rate:
        return x
    key = jax.random.fold_in(scope.key, zlib.crc32(scope.prefix.encode()))
    kept = 1 - scope.dropout_rate
    return jnp.where(jax.random.bernoulli(key, kept, x.shape), x / kept, 0)


def mlp(scope: Scope, x: Array) -> Array:
    *hidden, last = scope.children()
    for layer in hidden:
        x = jax.nn.relu(linear(layer, x))
    return linear(last, x)


def conv(scope: Scope, x: Array, stride: int = 1) -> Array:
    kernel = scope["weight"]
    if kernel.shape[0] == 1:
        return x[:, ::stride, ::stride] @ kernel[0, 0]
    padding = [(kernel.shape[0] // 2,) * 2] * 2
    layouts = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, dimension_numbers=layouts)


def depthwise_conv(scope: Scope, x: Array, stride: int) -> Array:
    """As nine shifted products, because XLA's gradients of a grouped convolution are slower."""
    _, height, width, _ = x.shape
    padded = jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    return sum(
        padded[:, i : i + height : stride, j : j + width : stride] * scope["weight"][i, j, 0]
        for i in range(3)
        for j in range(3)
    )


def batch_norm(scope: Scope, x: Array) -> Array:
    mean, variance = x.mean((0, 1, 2)), x.var((0, 1, 2))
    count = x.size // x.shape[-1]
    for name, value in ("running_mean", mean), ("running_var", variance * count / (count - 1)):
        scope.new_statistics[scope.prefix + name] = 0.9 * scope[name] + 0.1 * value
    return (x - mean) * (lax.rsqrt(variance + 1e-5) * scope["weight"]) + scope["bias"]


def conv_block(scope: Scope, x: Array, stride: int = 1, op: Callable[..., Array] = conv) -> Array:
    return batch_norm(scope / 1, op(scope / 0, x, stride))


def residual_block(scope: Scope, x: Array) -> Array:
    stride = 2 if "downsample.0.weight" in scope else 1
    y = jax.nn.relu(batch_norm(scope / "bn1", conv(scope / "conv1", x, stride)))
    y = batch_norm(scope / "bn2", conv(scope / "conv2", y))
    return jax.nn.relu(y + (x if stride == 1 else conv_block(scope / "downsample", x, stride)))


def resnet18(scope: Scope, x: Array) -> Array:
    x = jax.nn.relu(batch_norm(scope / "bn1", conv(scope / "conv1", x, 2)))
    padding = (0, 0), (1, 1), (1, 1), (0, 0)
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)
    for block in (scope / "blocks").children():
        x = residual_block(block, x)
    return linear(scope / "fc", x.mean((1, 2)))


def inverted_residual(scope: Scope, x: Array, stride: int) -> Array:
    y = jax.nn.relu6(conv_block(scope / "expand", x)) if "expand.0.weight" in scope else x
    y = jax.nn.relu6(conv_block(scope / "depthwise", y, stride, depthwise_conv))
    y = conv_block(scope / "project", y)
    return x + y if x.shape == y.shape else y


def mobilenet_v2(scope: Scope, x: Array) -> Array:
    strided_blocks = 1, 3, 6, 13
    x = jax.nn.relu6(conv_block(scope / "stem", x, 2))
    for index, block in enumerate((scope / "blocks").children()):
        x = inverted_residual(block, x, 2 if index in strided_blocks else 1)
    return linear(scope / "fc", jax.nn.relu6(conv_block(scope / "top", x)).mean((1, 2)))


def split_heads(x: Array, head_size: int) -> Array:
    return x.reshape(*x.shape[:2], -1, head_size).swapaxes(1, 2)


def attention(scope: Scope, query: Array, key: Array, value: Array, visible: Array) -> Array:
    """Takes [batch, heads, length, size], and gives the heads joined."""
    scores = query @ key.swapaxes(2, 3) * query.shape[-1] ** -0.5
    weights = jax.nn.softmax(jnp.where(visible, scores, jnp.finfo(scores.dtype).min))
    return lax.collapse((dropout(scope, weights) @ value).swapaxes(1, 2), 2)


def layer_norm(scope: Scope, x: Array) -> Array:
    centred = x - x.mean(-1, keepdims=True)
    variance = jnp.square(centred).mean(-1, keepdims=True)
    return centred * lax.rsqrt(variance + 1e-12) * scope["weight"] + scope["bias"]


def bert_output(scope: Scope, x: Array, residual: Array) -> Array:
    return layer_norm(scope / "LayerNorm", dropout(scope, linear(scope / "dense", x)) + residual)


def bert_layer(scope: Scope, x: Array, visible: Array) -> Array:
    inner = scope / "attention.self"
    heads = (split_heads(linear(inner / name, x), 32) for name in ("query", "key", "value"))
    x = bert_output(scope / "attention.output", attention(inner, *heads, visible), x)
    wide = jax.nn.gelu(linear(scope / "intermediate.dense", x), approximate=False)
    return bert_output(scope / "output", wide, x)


def minilm(scope: Scope, ids: Array, mask: Array) -> Array:
    bert = scope / "model.bert"
    tables = bert / "embeddings"
    x = tables["word_embeddings.weight"][ids] + tables["token_type_embeddings.weight"][0]
    x += tables["position_embeddings.weight"][: ids.shape[1]]
    x = dropout(tables, layer_norm(tables / "LayerNorm", x))
    for layer in (bert / "encoder.layer").children():
        x = bert_layer(layer, x, mask[:, None, None] > 0)
    pooled = jnp.tanh(linear(bert / "pooler.dense", x[:, 0]))
    return linear(scope / "model.classifier", dropout(scope, pooled))


def rms_norm(scope: Scope, x: Array) -> Array:
    return x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-5) * scope["weight"]


def rotate(x: Array) -> Array:
    length, size = x.shape[2:]
    angles = np.outer(np.arange(length), 1e5 ** -(np.arange(0, size, 2) / size))
    cos, sin = np.cos(angles, dtype=np.float32), np.sin(angles, dtype=np.float32)
    low, high = jnp.split(x, 2, -1)
    return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1)


def adapted(scope: Scope, x: Array) -> Array:
    update = linear(scope / "lora_B", linear(scope / "lora_A", x))
    return linear(scope / "base_layer", x) + 2 * update


def llama_attention(scope: Scope, x: Array, visible: Array) -> Array:
    query = rotate(split_heads(adapted(scope / "q_proj", x), 64))
    key = rotate(split_heads(linear(scope / "k_proj", x), 64))
    value = split_heads(adapted(scope / "v_proj", x), 64)
    shared = partial(jnp.repeat, repeats=query.shape[1] // key.shape[1], axis=1)
    return linear(scope / "o_proj", attention(scope, query, shared(key), shared(value), visible))


def llama_layer(scope: Scope, x: Array, visible: Array) -> Array:
    x += llama_attention(scope / "self_attn", rms_norm(scope / "input_layernorm", x), visible)
    y = rms_norm(scope / "post_attention_layernorm", x)
    gated = jax.nn.silu(linear(scope / "mlp.gate_proj", y)) * linear(scope / "mlp.up_proj", y)
    return x + linear(scope / "mlp.down_proj", gated)


def lora(scope: Scope, ids: Array, mask: Array) -> Array:
    llama = scope / "model.model"
    visible = jnp.tri(ids.shape[1], dtype=bool) & (mask[:, None, None] > 0)
    table = llama["embed_tokens.weight"]
    x = table[ids]
    for layer in (llama / "layers").children():
        x = llama_layer(layer, x, visible)
    return rms_norm(llama / "norm", x) @ table.T


def lstm_layer(scope: Scope, layer: int, x: Array) -> Array:
    """Takes and gives [length, batch, features]. One product serves the inputs of all steps."""
    recurrent = scope[f"weight_hh_l{layer}"]

    def cell(state: tuple[Array, Array], gates: Array) -> tuple[tuple[Array, Array], Array]:
        hidden, memory = state
        write, forget, update, read = jnp.split(gates + hidden @ recurrent, 4, -1)
        memory = jax.nn.sigmoid(forget) * memory + jax.nn.sigmoid(write) * jnp.tanh(update)
        hidden = jax.nn.sigmoid(read) * jnp.tanh(memory)
        return (hidden, memory), hidden

    bias = scope[f"bias_ih_l{layer}"] + scope[f"bias_hh_l{layer}"]
    zeros = jnp.zeros((x.shape[1], recurrent.shape[0]))
    return lax.scan(cell, (zeros, zeros), x @ scope[f"weight_ih_l{layer}"] + bias)[1]


def lstm(scope: Scope, ids: Array) -> Array:
    x = scope["embedding.weight"][ids.T]
    for layer in range(2):
        x = lstm_layer(scope / "rnn", layer, x)
    return linear(scope / "head", x).swapaxes(0, 1)


MODELS: dict[str, Callable[..., Array]] = {
    "tiny": mlp,
    "mlp": mlp,
    "resnet18": resnet18,
    "mobilenet_v2": mobilenet_v2,
    "minilm": minilm,
    "lora": lora,
    "lstm": lstm,
}
