"""Tensor operations: a plain reference, a tuned CPU version and a Triton version."""
