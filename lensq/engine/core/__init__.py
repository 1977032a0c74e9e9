"""The scheduler and its KV blocks."""
