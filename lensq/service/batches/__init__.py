"""A batch, from its input to its output files."""
