"""The timers that keep the queue and the store in order."""
