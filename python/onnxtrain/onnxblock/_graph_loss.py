"""Joins a loss that is an ONNX graph to the base model."""

import copy
from collections.abc import Callable, Iterator, Sequence

import onnx
import onnx.inliner

from onnxtrain._core import Error
from onnxtrain._protos import load_model
from onnxtrain._trainer import FilePath
from onnxtrain.onnxblock import _graph_utils
from onnxtrain.onnxblock._graph_utils import axes_of, opset_of
from onnxtrain.onnxblock.blocks import Block


class GraphLoss(Block):
    """A loss that is an ONNX model of its own, such as one exported from PyTorch.

    The names in a call go to its inputs, in order or by keyword. Each other input reads the base's
    input of the same name, or else becomes a new one. Its first output is the loss.
    """

    def __init__(self, model: onnx.ModelProto | FilePath | bytes) -> None:
        self._model = load_model(model)
        filled = {tensor.name for tensor in self._model.graph.initializer}
        self.input_names = [x.name for x in self._model.graph.input if x.name not in filled]

    def build(self, /, *ordered: str, **named: str) -> str | tuple[str, ...]:
        bound = self._bind(ordered, named)
        loss = _in_opset_of(self.base, self._model)
        renamed_axes = self._match_types(loss.graph, bound)
        for entry in loss.opset_import:
            _graph_utils.import_domain(self.base, entry.domain, entry.version)

        prefix = _graph_utils.generate_graph_name("loss") + "/"
        taken = _graph_utils.defined_names(self.base.graph)
        # Targets and outputs keep their names where they can, since users see those.
        ports = [*self.input_names, *(port.name for port in loss.graph.output)]
        names = {"": ""} | {name: name for name in ports if name not in taken} | bound
        _rename(loss.graph, lambda name: names.get(name, prefix + name), prefix)
        given = {*bound.values(), *(tensor.name for tensor in loss.graph.initializer)}
        for port in loss.graph.input:
            if port.name not in given:
                _graph_utils.add_input(port.name, _with_axes(port.type, renamed_axes))
        self.base.graph.initializer.extend(loss.graph.initializer)
        self.base.graph.node.extend(loss.graph.node)
        outputs = tuple(str(port.name) for port in loss.graph.output)
        return outputs[0] if len(outputs) == 1 else outputs

    def _bind(self, ordered: Sequence[str], named: dict[str, str]) -> dict[str, str]:
        """The base's value for each of the loss's inputs that does not become a new input."""
        if len(ordered) > len(self.input_names) or named.keys() - self.input_names[len(ordered) :]:
            raise Error(
                f"the loss graph takes {self.input_names}, but is given {[*ordered, *named]}. Give "
                "its inputs the names of the model's outputs, or choose those with loss_input_names"
            )
        given = dict(zip(self.input_names, ordered, strict=False)) | named
        _graph_utils.require_values(self.base, given.values(), "the loss graph")
        shared = {port.name for port in self.base.graph.input}.intersection(self.input_names)
        return {name: name for name in shared} | given

    def _match_types(self, loss: onnx.GraphProto, bound: dict[str, str]) -> dict[str, int | str]:
        """Gives the base's size or name for each named axis of the loss's bound inputs."""
        types = _graph_utils.infer_types(self.base)
        renamed: dict[str, int | str] = {}
        for port in loss.input:
            if bound.get(port.name) not in types:
                continue
            given = types[bound[port.name]]
            if not _fits(port.type, given.type):
                raise Error(
                    f"the loss graph takes {onnx.helper.printable_value_info(port)}, but is given "
                    f"{onnx.helper.printable_value_info(given)}. Check the order of its inputs, "
                    "and export it with the model's types and dynamic axes"
                )
            pairs = zip(axes_of(port.type) or [], axes_of(given.type) or [], strict=False)
            renamed |= {own: axis for own, axis in pairs if own and axis and isinstance(own, str)}
        return renamed


def _fits(declared: onnx.TypeProto, given: onnx.TypeProto) -> bool:
    if declared.tensor_type.elem_type != given.tensor_type.elem_type:
        return False
    wanted, actual = axes_of(declared), axes_of(given)
    if wanted is None or actual is None:
        return True
    return len(wanted) == len(actual) and all(
        a == b or isinstance(a, str) or isinstance(b, str)
        for a, b in zip(wanted, actual, strict=True)
    )


def _with_axes(value_type: onnx.TypeProto, renamed: dict[str, int | str]) -> onnx.TypeProto:
    axes = axes_of(value_type)
    if axes is None:
        return value_type
    shape = [None if a == "" else renamed.get(a, a) if isinstance(a, str) else a for a in axes]
    return onnx.helper.make_tensor_type_proto(value_type.tensor_type.elem_type, shape)


def _in_opset_of(base: onnx.ModelProto, loss: onnx.ModelProto) -> onnx.ModelProto:
    """A copy of the loss, without functions, whose ops mean the same in the base."""
    loss = onnx.inliner.inline_local_functions(loss) if loss.functions else copy.deepcopy(loss)
    own, wanted = opset_of(loss), opset_of(base)
    ops = {n.op_type for graph in _graphs_in(loss.graph) for n in graph.node if not n.domain}
    if own is None or wanted is None or all(_since(op, own) == _since(op, wanted) for op in ops):
        return loss
    try:
        return onnx.version_converter.convert_version(loss, wanted)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise Error(
            f"the loss graph has opset {own}, and cannot be converted to the model's {wanted}. "
            f"Export it with opset_version={wanted}. The converter said: {error}"
        ) from error


def _since(op: str, opset: int) -> int | None:
    try:
        return int(onnx.defs.get_schema(op, opset).since_version)
    except onnx.defs.SchemaError:
        return None


def _graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for attribute in (a for node in graph.node for a in node.attribute if a.HasField("g")):
        yield from _graphs_in(attribute.g)


def _rename(outermost: onnx.GraphProto, new_name: Callable[[str], str], node_prefix: str) -> None:
    for graph in _graphs_in(outermost):
        for item in [*graph.input, *graph.output, *graph.initializer, *graph.value_info]:
            item.name = new_name(item.name)
        for node in graph.node:
            node.name = node.name and node_prefix + node.name
            node.input[:] = list(map(new_name, node.input))
            node.output[:] = list(map(new_name, node.output))
