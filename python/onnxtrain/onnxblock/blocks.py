"""Blocks add nodes to the base model. They take and return the names of values."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from onnxtrain.onnxblock import _graph_utils
from onnxtrain.onnxblock._graph_utils import add_constant, add_node
from onnxtrain.onnxblock.model_accessor import current


class Block(ABC):
    """Override `build`, in which `self.base` is the model to add to.

    `temp_file_name` is accepted as in ONNX Runtime, but blocks write no file.
    """

    base: onnx.ModelProto = None

    def __init__(self, temp_file_name: str = "temp.onnx") -> None:  # noqa: B027
        pass

    @abstractmethod
    def build(self, *args: Any, **kwargs: Any) -> Any:
        """Adds nodes, itself or by calling other blocks, and returns their outputs' names."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.base = current().model
        return self.build(*args, **kwargs)

    def infer_shapes_on_base(self) -> onnx.ModelProto:
        """Returns a copy of the base, with the types of its inner values."""
        model = onnx.ModelProto()
        model.CopyFrom(current().model)
        del model.graph.value_info[:]
        made = {name for node in model.graph.node for name in node.output}
        types = _graph_utils.infer_types(current().model)
        model.graph.value_info.extend(info for name, info in types.items() if name in made)
        return model


class _BinaryOp(Block):
    def __init__(self, op_name: str) -> None:
        self._op_name = op_name

    def build(self, input_name1: str, input_name2: str) -> str:
        return add_node(self._op_name, input_name1, input_name2)


class _UnaryOp(Block):
    def __init__(self, op_name: str, **attributes: Any) -> None:
        self._op_name = op_name
        self._attributes = attributes

    def build(self, input_name: str) -> str:
        return add_node(self._op_name, input_name, **self._attributes)


class Add(_BinaryOp):
    """a + b"""

    def __init__(self) -> None:
        super().__init__("Add")


class Sub(_BinaryOp):
    """a - b"""

    def __init__(self) -> None:
        super().__init__("Sub")


class Mul(_BinaryOp):
    """a * b"""

    def __init__(self) -> None:
        super().__init__("Mul")


class Div(_BinaryOp):
    """a / b"""

    def __init__(self) -> None:
        super().__init__("Div")


class Sigmoid(_UnaryOp):
    """1 / (1 + exp(-x))"""

    def __init__(self) -> None:
        super().__init__("Sigmoid")


class Log(_UnaryOp):
    """The natural logarithm."""

    def __init__(self) -> None:
        super().__init__("Log")


class Neg(_UnaryOp):
    """-x"""

    def __init__(self) -> None:
        super().__init__("Neg")


class Abs(_UnaryOp):
    """|x|"""

    def __init__(self) -> None:
        super().__init__("Abs")


class ReduceMean(_UnaryOp):
    """The mean of all elements."""

    def __init__(self, keepdims: bool = True) -> None:
        super().__init__("ReduceMean", keepdims=int(keepdims))


class ReduceSum(_UnaryOp):
    """The sum of all elements."""

    def __init__(self, keepdims: bool = True) -> None:
        super().__init__("ReduceSum", keepdims=int(keepdims))


class Cast(_UnaryOp):
    """Converts to an element type, such as `onnx.TensorProto.FLOAT`."""

    def __init__(self, to: int) -> None:
        super().__init__("Cast", to=to)


class Pow(Block):
    """x ** exponent"""

    def __init__(self, exponent: float) -> None:
        self._exponent = exponent

    def build(self, pow_input_name: str) -> str:
        return add_node("Pow", pow_input_name, add_constant("pow_exponent", [self._exponent]))


class Constant(Block):
    """A float32 initializer of shape [1]."""

    def __init__(self, value_float: float) -> None:
        self._value = value_float

    def build(self) -> str:
        return add_constant("initializer", [self._value])


class Clip(Block):
    """Keeps float32 values within the bounds that are given."""

    def __init__(self, clip_min: float | None = None, clip_max: float | None = None) -> None:
        self._bounds = clip_min, clip_max

    def build(self, clip_input_name: str) -> str:
        if (_graph_utils.opset_of(self.base) or 0) < 11:  # The bounds were attributes.
            low, high = (None if x is None else float(x) for x in self._bounds)
            return add_node("Clip", clip_input_name, min=low, max=high)
        bounds = ["" if x is None else add_constant("clip_bound", x) for x in self._bounds]
        return add_node("Clip", clip_input_name, *bounds)


class SequenceConstruct(Block):
    """Gathers tensors into a sequence."""

    def build(self, *sequence_input_names: str) -> str:
        return add_node("SequenceConstruct", *sequence_input_names)


class ReduceAllL2(Block):
    """The L2 norm of all the tensors together, in standard ops."""

    def build(self, *reduce_node_input_names: str) -> str:
        squares = [add_node("ReduceSumSquare", x, keepdims=0) for x in reduce_node_input_names]
        return add_node("Sqrt", add_node("Sum", *squares))


class PassThrough(Block):
    """Returns its arguments, as a tuple."""

    def build(self, *input_names: str) -> tuple[str, ...]:
        return input_names


class InputLike(Block):
    """Adds an input with the type and shape of the value `like`."""

    def __init__(self, like: str) -> None:
        self._like = like

    def build(self, input_name: str | None = None) -> str:
        return _graph_utils.add_input(
            input_name or _graph_utils.generate_graph_name("input"),
            _graph_utils.type_of(self.base, self._like, "InputLike"),
        )


class LabelEncoder(Block):
    """Maps each key to its value, and anything else to the default. Strings do not train."""

    def __init__(
        self,
        default_float: float = 0.0,
        default_int64: int = -1,
        default_string: str = "_Unused",
        keys_floats: Sequence[float] | None = None,
        keys_int64s: Sequence[int] | None = None,
        keys_strings: Sequence[str] | None = None,
        values_floats: Sequence[float] | None = None,
        values_int64s: Sequence[int] | None = None,
        values_strings: Sequence[str] | None = None,
    ) -> None:
        self._attributes: dict[str, Any] = {
            "default_float": float(default_float),
            "default_int64": default_int64,
            "default_string": default_string,
            "keys_floats": None if keys_floats is None else list(map(float, keys_floats)),
            "keys_int64s": keys_int64s,
            "keys_strings": keys_strings,
            "values_floats": None if values_floats is None else list(map(float, values_floats)),
            "values_int64s": values_int64s,
            "values_strings": values_strings,
        }

    def build(self, label_encoder_input_name: str) -> str:
        _graph_utils.import_domain(self.base, "ai.onnx.ml", 2)
        return add_node(
            "LabelEncoder", label_encoder_input_name, domain="ai.onnx.ml", **self._attributes
        )


class Linear(Block):
    """alpha * x @ weight + beta * bias, with new initializers from `np.random.randn`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        alpha: float = 1.0,
        beta: float = 1.0,
    ) -> None:
        self._shapes = {"linear.weight": [in_features, out_features]}
        if bias:
            self._shapes["linear.bias"] = [out_features]
        self._alpha = float(alpha)
        self._beta = float(beta)

    def build(self, linear_input_name: str) -> str:
        weights = [add_constant(n, np.random.randn(*shape)) for n, shape in self._shapes.items()]
        return add_node("Gemm", linear_input_name, *weights, alpha=self._alpha, beta=self._beta)
