"""Queues and counters in Redis. All can be rebuilt from the store."""
