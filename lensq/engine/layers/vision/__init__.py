"""The parts of vision encoders."""
