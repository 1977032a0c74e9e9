"""The kernels in Triton, for NVIDIA GPUs of compute capability 8.0 and later."""

import os

# Fused multiply-adds are Triton 3.9's default. It warns unless asked, since 3.10 will drop them.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
