"""The model that blocks add to."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

import onnx

from onnxtrain._core import Error
from onnxtrain._trainer import FilePath
from onnxtrain.custom_ops import register_custom_ops_library

# The newest that ONNX Runtime Training reads, whatever the onnx package knows.
NEWEST_OPSET = 21


@dataclass
class ModelAccessor:
    """`path` is the file that the model came from, beside which any external data lies."""

    model: onnx.ModelProto
    path: FilePath | None = None

    @property
    def has_path(self) -> bool:
        return self.path is not None

    @property
    def folder(self) -> Path | None:
        return None if self.path is None else Path(self.path).absolute().parent


_CURRENT: ContextVar[ModelAccessor | None] = ContextVar("base", default=None)


def current() -> ModelAccessor:
    """The base that is open in this thread."""
    accessor = _CURRENT.get()
    if accessor is None:
        raise Error("a block needs a model to add to. Call it inside `with onnxblock.base(model):`")
    return accessor


@contextmanager
def base(model: onnx.ModelProto, model_path: FilePath | None = None) -> Iterator[ModelAccessor]:
    """Makes blocks add to a copy of `model`. External data that is not loaded needs the path."""
    if not isinstance(model, onnx.ModelProto):
        raise TypeError(f"base takes an onnx.ModelProto, not {model!r}. Or use empty_base()")
    accessor = ModelAccessor(copy.deepcopy(model), model_path)
    token = _CURRENT.set(accessor)
    try:
        yield accessor
    finally:
        _CURRENT.reset(token)


@contextmanager
def empty_base(opset_version: int | None = None) -> Iterator[ModelAccessor]:
    """Makes blocks add to a new model, with the oldest IR version that its opset allows."""
    standard = onnx.helper.make_opsetid("", opset_version or NEWEST_OPSET)
    model = onnx.ModelProto(
        ir_version=max(onnx.helper.find_min_ir_version_for([standard]), 7),
        producer_name="onnxtrain",
        opset_import=[standard, onnx.helper.make_opsetid("com.microsoft", 1)],
        graph=onnx.GraphProto(name="graph"),
    )
    with base(model) as accessor:
        yield accessor


@contextmanager
def custom_op_library(custom_op_library_path: FilePath) -> Iterator[str]:
    """Registers a library's ops. They stay registered afterwards, since training needs them."""
    register_custom_ops_library(custom_op_library_path)
    yield os.fsdecode(custom_op_library_path)
