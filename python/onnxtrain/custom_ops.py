"""Ops and gradients of your own.

A key is "domain::OpType", or "::OpType" in ONNX's own domain. Each registration is for the whole
process, and replaces any earlier one of its kind. Register before opening a model.
"""

import atexit
import json
import operator
import os
import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from onnxtrain import _core
from onnxtrain._core import Error, Size

_Function = TypeVar("_Function", bound=Callable[[], Any])


class TensorType(NamedTuple):
    """A `Size` may be a formula in the named axes. Arithmetic keeps it so, and `int` fixes it."""

    dtype: DTypeLike
    shape: Sequence[Size | int]


@dataclass
class GradientNodeAttributeDefinition:
    """An attribute of a `GradientNodeDefinition`, with its value as JSON."""

    name: str = ""
    value_json: str = "null"
    dtype: str = ""
    is_tensor: bool = False


@dataclass
class GradientNodeDefinition:
    """A node of a gradient in the long form, as ONNX Runtime's binding takes it."""

    op_type: str = ""
    domain: str = ""
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    attributes: Sequence[GradientNodeAttributeDefinition] = field(default_factory=list)


def register_custom_op(
    key: str, kernel: Callable[..., Any], output_types: Callable[..., Any] | None = None
) -> None:
    """Adds an op that onnxtrain does not have.

    Args:
        key: "domain::OpType".
        kernel: Takes the node's inputs as NumPy arrays, or None for one that is left out, and its
            attributes by keyword. Returns an array, or a tuple of them. It may be called any number
            of times, so it must depend on nothing else.
        output_types: Takes a `TensorType` for each input, and the attributes. Returns a
            `TensorType`, or a list of them. By default, each output is like the first input.
    """
    if not callable(kernel) or not (output_types is None or callable(output_types)):
        raise TypeError(f"the kernel and the output_types of '{key}' must be functions")
    op = _PythonOp(kernel, output_types)
    _OPS[id(op)] = op
    _core.register_custom_op(key, id(op), output_types is not None)


def register_gradient_definition(
    key: str, nodes: Iterable[Sequence[Any] | GradientNodeDefinition]
) -> None:
    """Gives any op a gradient, written as ONNX nodes in the model's opset.

    A node is `(op_type, inputs, outputs)`, with `(op_type, domain)` for an op outside ONNX, and may
    end in `{name: {"value": ..., "dtype": ..., "is_tensor": ...}}` for its attributes. The names
    I(i), O(i) and GO(i) are the op's inputs, outputs and outputs' gradients. GI(i) is the gradient
    to compute for an input.
    """
    short = [_as_tuple(n) if isinstance(n, GradientNodeDefinition) else n for n in nodes]
    _core.register_gradient_definition(key, json.dumps(short, default=_as_plain))


def register_gradient(domain: str, name: str) -> Callable[[_Function], _Function]:
    """Decorates a function that returns the nodes for `register_gradient_definition`."""

    def register(function: _Function) -> _Function:
        register_gradient_definition(f"{domain}::{name}", function())
        return function

    return register


def register_custom_stop_gradient_edges(key: str, edges: Iterable[int]) -> None:
    """Makes the inputs of any op at these positions get no gradient."""
    _core.register_custom_stop_gradient_edges(key, set(edges))


def unregister_custom_op(key: str) -> None:
    """Forgets the kernel, the gradient and the stopped edges under a key."""
    _core.unregister_custom_op(key)


def register_custom_ops_library(path: str | bytes | os.PathLike[str]) -> None:
    """Registers the ops of a shared library that is written to onnxtrain_c.h."""
    _core.register_custom_ops_library(os.fsdecode(path))


def _as_tuple(node: GradientNodeDefinition) -> tuple[Any, ...]:
    attributes = {
        a.name: {"value": json.loads(a.value_json), "dtype": a.dtype, "is_tensor": a.is_tensor}
        for a in node.attributes
    }
    return (node.op_type, node.domain), node.inputs, node.outputs, attributes


def _as_plain(value: object) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"a gradient definition holds strings, numbers and lists, not {value!r}")


@dataclass
class _PythonOp:
    """What the engine calls."""

    kernel: Callable[..., Any]
    output_types: Any

    def compute(
        self, inputs: list[Any], outputs: list[NDArray[Any]], attributes: dict[str, Any]
    ) -> None:
        returned = self.kernel(*inputs, **attributes)
        results = returned if isinstance(returned, tuple | list) else [returned]
        if len(results) != len(outputs):
            raise Error(f"its kernel returned {len(results)} arrays for {len(outputs)} outputs")
        for index, (result, output) in enumerate(
            zip(map(np.asarray, results), outputs, strict=True)
        ):
            if result.shape != output.shape or not np.can_cast(
                result.dtype, output.dtype, "same_kind"
            ):
                raise Error(
                    f"its kernel returned {result.dtype}{list(result.shape)} for output {index}, "
                    f"which should be {output.dtype}{list(output.shape)}. Correct the kernel, or "
                    "register it with output_types"
                )
            output[...] = result

    def infer(self, inputs: list[Any], attributes: dict[str, Any]) -> list[tuple[str, list[Size]]]:
        given = [x and TensorType(np.dtype(x[0]), tuple(x[1])) for x in inputs]
        returned = self.output_types(*given, **attributes)
        types = returned if type(returned) in (tuple, list) else [returned]
        if not all(isinstance(each, TensorType) for each in types):
            raise Error(f"its output_types returned {returned!r}, not a TensorType for each output")
        return [(np.dtype(dtype).name, list(map(_as_size, shape))) for dtype, shape in types]


def _as_size(size: Size | int) -> Size:
    return size if isinstance(size, Size) else Size(operator.index(size))


def _account_of(exception: Exception) -> str:
    """Only text crosses the engine, so this keeps the place where the user's function failed."""
    if isinstance(exception, Error):
        return str(exception)
    places = [f for f in traceback.extract_tb(exception.__traceback__) if f.filename != __file__]
    where = f" at {places[-1].filename}, line {places[-1].lineno}" if places else ""
    return f"its Python function raised {exception!r}{where}"


# By id. A compiled step may still use an op that has been replaced, so none is dropped before
# the exit. Kept any longer, a kernel could keep the models in its module from being released.
_OPS: dict[int, _PythonOp] = {}
atexit.register(_OPS.clear)
