"""The engine process: it runs the model."""
