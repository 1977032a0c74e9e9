"""From messages to token ids and pixels."""
