"""PyTorch's step with the model and the loss under torch.compile."""

import ctypes
import os
import sys
from collections.abc import Callable
from pathlib import Path

from torch._inductor.cpu_vec_isa import pick_vec_isa

import system_pytorch
from files import Task


def expose_sleef() -> None:
    """conda-forge's PyTorch keeps SLEEF in a library that Inductor does not link.

    Inductor's probe for vector instructions then fails, and it silently writes scalar code.
    """
    for library in Path(sys.prefix, "lib").glob("libsleef.so"):
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
        os.environ["LD_PRELOAD"] = str(library)  # The probe runs in a child process.


def open_step(task: Task) -> Callable[[], float]:
    expose_sleef()
    if not pick_vec_isa():
        raise RuntimeError("Inductor cannot use vector instructions, so its time would be unfair")
    return system_pytorch.open_step(task, compiled=True)
