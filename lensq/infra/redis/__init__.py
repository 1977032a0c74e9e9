"""Queues and counters in Redis. All can be rebuilt from the store.

The names of keys, fields and channels are stored format, which two releases share during an
upgrade. So `agenda`, `widths`, `places`, `ticket` and `live` stay, whatever the code calls them.
"""
