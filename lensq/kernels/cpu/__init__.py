"""The tuned CPU kernels: oneDNN products, and Numba for everything between them."""
