"""Conversions for the data that DLPack cannot hand over as it is."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def as_plain_array(value: Any) -> NDArray[Any] | None:
    """Copies lists, scalars, data frames and unusual arrays. Gives None for anything else."""
    if hasattr(value, "detach"):  # PyTorch does not share a tensor that records gradients.
        value = value.detach()
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        return None
    if array.dtype.kind not in "biuf":
        return None
    return array.astype(array.dtype.newbyteorder("="), order="C")
