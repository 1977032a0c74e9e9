"""The tuned CPU kernels: oneDNN matmuls, and Numba for everything between them."""
