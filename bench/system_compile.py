"""PyTorch's step with the model and the loss under torch.compile."""

from functools import partial

import system_pytorch

open_step = partial(system_pytorch.open_step, compiled=True)
