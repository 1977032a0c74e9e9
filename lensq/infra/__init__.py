"""The outside world: store, queue and settings."""
