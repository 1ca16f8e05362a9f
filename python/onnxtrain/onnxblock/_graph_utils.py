"""Questions about a graph, and additions to it."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike

from onnxtrain._core import Error
from onnxtrain._protos import without_weights
from onnxtrain.onnxblock.model_accessor import current

_NUMBERS = itertools.count(1)


def generate_graph_name(token: str) -> str:
    """A name that the base does not have, though an earlier process may have added to it."""
    taken = _mentioned_names(current().model.graph)
    names = (f"onnx::{token}::{number}" for number in _NUMBERS)
    return next(name for name in names if name not in taken)


def node_arg_exists(model: onnx.ModelProto, node_arg_name: str) -> bool:
    """Whether an input, an initializer or a node of the main graph gives this name a value."""
    return node_arg_name in defined_names(model.graph)


def defined_names(graph: onnx.GraphProto) -> set[str]:
    given = {item.name for item in itertools.chain(graph.input, graph.initializer)}
    return given.union(*(node.output for node in graph.node)) - {""}


def _mentioned_names(graph: onnx.GraphProto) -> set[str]:
    return defined_names(graph) | {node.name for node in graph.node}


def require_values(model: onnx.ModelProto, names: Iterable[object], reader: str) -> None:
    defined = defined_names(model.graph)
    for name in names:
        if not isinstance(name, str) or name not in defined:
            raise Error(
                f"{reader} is given {name!r}, which is not the name of a value in the model. Pass "
                "an input, an initializer, a node's output, or what another block returned"
            )


def add_node(
    op: str, *inputs: str, domain: str = "", extra_outputs: Sequence[str] = (), **attributes: Any
) -> str:
    """Adds a node to the base, and returns the name of its first output."""
    model = current().model
    require_values(model, [name for name in inputs if name != ""], op)
    output = generate_graph_name(f"{op.lower()}_output")
    outputs = [output, *map(generate_graph_name, extra_outputs)]
    node = onnx.helper.make_node(op, inputs, outputs, f"{output}/{op}", **attributes)
    node.domain = domain
    model.graph.node.append(node)
    return output


def add_constant(token: str, value: ArrayLike, element_type: int = onnx.TensorProto.FLOAT) -> str:
    array = np.asarray(value, onnx.helper.tensor_dtype_to_np_dtype(element_type))
    name = generate_graph_name(token)
    current().model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return name


def add_input(name: str, value_type: onnx.TypeProto) -> str:
    model = current().model
    if node_arg_exists(model, name):
        raise Error(f"the model has a value called '{name}' already. Give the input another name")
    model.graph.input.append(onnx.ValueInfoProto(name=name, type=value_type))
    return name


def opset_of(model: onnx.ModelProto, domain: str = "") -> int | None:
    names = ("", "ai.onnx") if domain in ("", "ai.onnx") else (domain,)
    return next((entry.version for entry in model.opset_import if entry.domain in names), None)


def import_domain(model: onnx.ModelProto, domain: str, version: int) -> None:
    if opset_of(model, domain) is None:
        model.opset_import.append(onnx.helper.make_opsetid(domain, version))


def infer_types(model: onnx.ModelProto) -> dict[str, onnx.ValueInfoProto]:
    """What ONNX's shape inference can tell about the values of the main graph."""
    graph = onnx.shape_inference.infer_shapes(without_weights(model), data_prop=True).graph
    declare = onnx.helper.make_tensor_value_info
    constants = [declare(t.name, t.data_type, t.dims) for t in graph.initializer]
    infos = itertools.chain(graph.value_info, graph.output, constants, graph.input)
    return {info.name: info for info in infos if info.HasField("type")}


def type_of(model: onnx.ModelProto, name: str, reader: str) -> onnx.TypeProto:
    require_values(model, [name], reader)
    info = infer_types(model).get(name)
    if info is None:
        raise Error(f"{reader} needs the type of '{name}'. Add it to the graph's value_info")
    return info.type


def axes_of(value_type: onnx.TypeProto) -> list[int | str] | None:
    """Each axis's size or name, "" if it has neither. None if even the rank is unknown."""
    tensor = value_type.tensor_type
    if not tensor.HasField("shape"):
        return None
    return [d.dim_value if d.HasField("dim_value") else d.dim_param for d in tensor.shape.dim]


def as_names(returned: str | Sequence[str] | None, block: object) -> list[str]:
    names = list(returned) if isinstance(returned, tuple | list) else [returned]
    if not names or not all(isinstance(name, str) for name in names):
        raise Error(f"{type(block).__name__}.build returned {returned!r}, not names of values")
    return list(map(str, names))


def register_graph_outputs(model: onnx.ModelProto, output_names: str | Sequence[str]) -> None:
    """Makes these the model's only outputs."""
    names = [output_names] if isinstance(output_names, str) else list(dict.fromkeys(output_names))
    require_values(model, names, "the list of outputs")
    types = infer_types(model)
    # A former output's type may be all that tells the shape of a custom op's result.
    known = {info.name for info in model.graph.value_info}.union(names)
    model.graph.value_info.extend(
        [port for port in model.graph.output if port.name not in known and port.HasField("type")]
    )
    del model.graph.output[:]
    model.graph.output.extend(types.get(name, onnx.ValueInfoProto(name=name)) for name in names)
