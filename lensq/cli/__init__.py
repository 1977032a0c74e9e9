"""The commands, which wire the other packages together."""
