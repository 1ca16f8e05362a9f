"""Loads ModelProtos and hands them on, though their weights be external or over 2 GiB."""

import math
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx

from onnxtrain._core import Error

# Shape inference reads the elements only of tensors that hold sizes, which are smaller.
_MOST_SMALL_ELEMENTS = 1024
# Of weights. Protobuf cannot serialize 2 GiB, and the rest of the model needs room too.
_MOST_INLINE_BYTES = 1800 << 20


def load_model(model: object, load_external_data: bool = True) -> onnx.ModelProto:
    """From a path or bytes. A ModelProto is returned as it is."""
    if isinstance(model, onnx.ModelProto):
        return model
    if not isinstance(model, str | os.PathLike | bytes):
        raise TypeError(f"expected a path, bytes or an onnx.ModelProto, not {model!r}")
    label = "the model" if isinstance(model, bytes) else f"'{os.fspath(model)}'"
    try:
        if isinstance(model, bytes):
            loaded = onnx.load_from_string(model)
        else:
            loaded = onnx.load(model, "protobuf", load_external_data)
    except Exception as error:  # From the system, protobuf or ONNX, with no common base.
        raise Error(f"{label} cannot be loaded as an ONNX model: {error}") from error
    if not loaded.graph.output:
        raise Error(f"{label} is not an ONNX model with outputs. Copy or export it again")
    return loaded


def without_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy whose large initializers have a type and a shape but no data."""
    tensors = (_hollow(t) if _is_large(t) else t for t in model.graph.initializer)
    return _with_initializers(model, tensors)


@contextmanager
def staged(model: onnx.ModelProto, folder: Path | None) -> Iterator[bytes | Path]:
    """The model as the engine reads it: bytes, or else a temporary file with its data beside it."""
    locations = {_location(tensor) for tensor in _tensors_in(model.graph) if _is_external(tensor)}
    inline = sum(_byte_size(t) for t in model.graph.initializer if not _is_external(t))
    if not locations and inline <= _MOST_INLINE_BYTES:
        yield model.SerializeToString()
        return
    with tempfile.TemporaryDirectory(prefix="onnxtrain-") as name:
        stage = Path(name)
        for location in set(map(Path, locations)):
            original = _data_file(folder, str(location))
            (stage / location).parent.mkdir(parents=True, exist_ok=True)
            (stage / location).symlink_to(original)
        # Named after the folder, so that no link has the name.
        path = stage / f"{stage.name}.onnx"
        if inline > _MOST_INLINE_BYTES:
            model = _with_initializers(model, _written_to(path.with_suffix(".data"), model.graph))
        path.write_bytes(model.SerializeToString())
        yield path


def _written_to(path: Path, graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    with path.open("wb") as file:
        for tensor in graph.initializer:
            if not _is_large(tensor) or not tensor.HasField("raw_data"):
                yield tensor
                continue
            outside = _replaced(_hollow(tensor), data_location=onnx.TensorProto.EXTERNAL)
            outside.external_data.add(key="location", value=path.name)
            outside.external_data.add(key="offset", value=str(file.tell()))
            file.write(tensor.raw_data)
            yield outside


def _data_file(folder: Path | None, location: str) -> Path:
    if folder is None:
        raise Error(f"the model's data is in the file '{location}'. Give the model's path")
    if Path(location).is_absolute() or ".." in Path(location).parts:
        raise Error(f"the model's data is in '{location}', outside the model's folder")
    if not (folder / location).is_file():
        raise Error(f"the model's data file '{folder / location}' is missing. Copy it there")
    return folder / location


def _tensors_in(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        yield attribute.t
        if attribute.HasField("g"):
            yield from _tensors_in(attribute.g)


def _replaced(message: Any, **fields: Any) -> Any:
    """A copy of a protobuf message that never copies the fields that it replaces."""
    return type(message)(**{field.name: value for field, value in message.ListFields()} | fields)


def _with_initializers(model: onnx.ModelProto, tensors: Iterable[Any]) -> onnx.ModelProto:
    return _replaced(model, graph=_replaced(model.graph, initializer=list(tensors)))


def _hollow(tensor: onnx.TensorProto) -> onnx.TensorProto:
    return onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)


def _is_large(tensor: onnx.TensorProto) -> bool:
    return bool(math.prod(tensor.dims) > _MOST_SMALL_ELEMENTS)


def _is_external(tensor: onnx.TensorProto) -> bool:
    return bool(tensor.data_location == onnx.TensorProto.EXTERNAL)


def _location(tensor: onnx.TensorProto) -> str:
    return next((field.value for field in tensor.external_data if field.key == "location"), "")


def _byte_size(tensor: onnx.TensorProto) -> int:
    width = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    return int(math.prod(tensor.dims) * width)
