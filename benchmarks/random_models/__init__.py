"""Checkpoints with random weights, in the published formats and made with no network."""
