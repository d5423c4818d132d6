"""Drop-ins for PyTorch's attention functions, and the back end of torch.compile.

The drop-ins have gradients, and survive torch.compile.
"""

import torch

# An older one crashes when it traces on a second thread.
if torch.__version__ < "2.13":
    raise ImportError(f"attnc needs PyTorch 2.13 or later, and this is {torch.__version__}")

from attnc.torch._flex import flex_attention
from attnc.torch._jit.backend import compile_backend
from attnc.torch._sdpa import scaled_dot_product_attention
from attnc.torch._sparse import sparse_attention

__all__ = ["compile_backend", "flex_attention", "scaled_dot_product_attention", "sparse_attention"]
