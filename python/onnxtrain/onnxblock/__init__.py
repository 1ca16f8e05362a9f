"""Builds losses, optimizers and training graphs from blocks. It needs the onnx package."""

from onnxtrain.onnxblock import blocks, loss, optim
from onnxtrain.onnxblock.blocks import Block
from onnxtrain.onnxblock.checkpoint_utils import load_checkpoint_to_model, save_checkpoint
from onnxtrain.onnxblock.model_accessor import base, custom_op_library, empty_base
from onnxtrain.onnxblock.onnxblock import ForwardBlock, TrainingBlock

__all__ = [
    "Block",
    "ForwardBlock",
    "TrainingBlock",
    "base",
    "blocks",
    "custom_op_library",
    "empty_base",
    "load_checkpoint_to_model",
    "loss",
    "optim",
    "save_checkpoint",
]
