"""The keywords on how a step is computed, which Trainer and Module share."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal, TypeAlias, TypedDict

from onnxtrain import _core
from onnxtrain._core import Error

if TYPE_CHECKING:
    from typing_extensions import Unpack

Patterns: TypeAlias = str | Iterable[str]


class StepKeywords(TypedDict, total=False):
    precision: Literal["fp32", "bf16", "fp16"]
    keep_float32: Patterns
    keep_16_bit: Patterns
    tanh_gelu: bool
    memory_limit: int | str | None
    recompute: Patterns
    skip_padding: bool


def pattern_list(patterns: Patterns) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns)


def step_options(**given: "Unpack[StepKeywords]") -> _core.StepOptions:
    if unknown := given.keys() - StepKeywords.__annotations__:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    precision = given.get("precision", "fp32")
    if precision not in _core.Precision.__members__:
        raise Error(f"precision is {precision!r}, but must be 'fp32', 'bf16' or 'fp16'")
    options = _core.StepOptions()
    options.precision = _core.Precision[precision]
    options.keep_float32 = pattern_list(given.get("keep_float32", ()))
    options.keep_16_bit = pattern_list(given.get("keep_16_bit", ()))
    options.tanh_gelu = bool(given.get("tanh_gelu", False))
    if (limit := given.get("memory_limit")) is not None:
        options.memory_limit = _core.parse_bytes(str(limit))
    options.recompute = pattern_list(given.get("recompute", ()))
    options.skip_padding = bool(given.get("skip_padding", True))
    return options
