"""Loss scalers for fp16, with the names and arguments of `onnxruntime.training.amp`."""

from typing import Protocol

from onnxtrain import _core

__all__ = ["DynamicLossScaler", "LossScaler"]


class _Outcome(Protocol):
    @property
    def all_finite(self) -> bool: ...


class LossScaler:
    """A static scale. A step whose gradients overflow is skipped.

    Args:
        loss_scale: What the loss is multiplied by before the backward pass.
        patience: How many steps in a row may be skipped. One more is an error.
    """

    __slots__ = ("_native",)  # Assigning to a setting would have no effect, so it is an error.

    def __init__(self, loss_scale: float, *, patience: int = 16) -> None:
        self._start(loss_scale=loss_scale, automatic_update=False, patience=patience)

    def _start(self, **given: float) -> None:
        settings = _core.LossScalerSettings()
        for name, value in given.items():
            setattr(settings, name, value)
        self._native = _core.LossScaler(settings)

    @property
    def loss_scale(self) -> float:
        """The scale of the next step."""
        return self._native.loss_scale()

    @loss_scale.setter
    def loss_scale(self, scale: float) -> None:
        self._native.set_loss_scale(scale)

    @property
    def skipped_steps(self) -> int:
        return self._native.skipped_steps()

    def reset(self) -> None:
        """Goes back to the first scale, and counts anew."""
        self._native.reset()

    def update(self, train_step_info: bool | _Outcome) -> float:
        """For a loop that passes the scale itself: takes `all_finite`, and gives the next scale."""
        self._native.update(bool(getattr(train_step_info, "all_finite", train_step_info)))
        return self.loss_scale


class DynamicLossScaler(LossScaler):
    """A scale that falls when the gradients overflow, and grows while they do not.

    Args:
        automatic_update: Without it the scale is static.
        loss_scale: The first scale.
        up_scale_window: The clean steps in a row after which the scale grows.
        min_loss_scale: The least scale.
        max_loss_scale: The greatest.
        growth_factor: For the scale after a clean window.
        backoff_factor: For the scale after an overflow.
        patience: How many steps in a row may be skipped at the least scale. One more is an error.
    """

    __slots__ = ()

    def __init__(
        self,
        automatic_update: bool = True,
        loss_scale: float = 2.0**16,
        up_scale_window: int = 2000,
        min_loss_scale: float = 1.0,
        max_loss_scale: float = 2.0**24,
        *,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        patience: int = 16,
    ) -> None:
        self._start(
            automatic_update=bool(automatic_update),
            loss_scale=loss_scale,
            up_scale_window=up_scale_window,
            min_loss_scale=min_loss_scale,
            max_loss_scale=max_loss_scale,
            growth_factor=growth_factor,
            backoff_factor=backoff_factor,
            patience=patience,
        )

    @property
    def automatic_update(self) -> bool:
        return self._native.settings().automatic_update

    @property
    def up_scale_window(self) -> int:
        return self._native.settings().up_scale_window

    @property
    def min_loss_scale(self) -> float:
        return self._native.settings().min_loss_scale

    @property
    def max_loss_scale(self) -> float:
        return self._native.settings().max_loss_scale


def _native_scaler(scaler: object) -> _core.LossScaler:
    if not isinstance(scaler, LossScaler):
        raise TypeError(f"loss_scaler must be a scaler of onnxtrain.amp, not {scaler!r}")
    if type(scaler).update is not LossScaler.update:
        raise TypeError(
            f"the engine cannot call {type(scaler).__name__}.update. Pass each step its "
            "loss_scale instead, and call update yourself"
        )
    return scaler._native


def _scaler_in_use(given: LossScaler | None, native: _core.LossScaler | None) -> LossScaler | None:
    """The caller's own object, or else one for the engine's default."""
    if given is not None or native is None:
        return given
    scaler = DynamicLossScaler()
    scaler._native = native
    return scaler
