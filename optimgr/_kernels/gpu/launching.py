"""How every kernel is launched: on the current stream of its table's device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from optimgr._kernels.gpu.transfer import THREADS

_WARP = 64 if torch.version.hip else 32


def launch(kernel: Any, blocks: int, table: Tensor, *args: Any) -> None:
    """A kernel's first two arguments are a table, and the number of its columns."""
    # The interpreter would warn of masked-off numbers.
    with torch.cuda.device(table.device) if table.is_cuda else np.errstate(all="ignore"):
        # No fused multiply-adds: a value must round the same on the aligned path as on the other,
        # or results would depend on where state lies.
        options = {"num_warps": THREADS.value // _WARP, "enable_fp_fusion": False}
        kernel[(blocks,)](table, table.shape[1], *args, **options)
