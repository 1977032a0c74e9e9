"""The size of a KV block. The scheduler needs it too, so this module imports no torch."""

BLOCK_TOKENS = 16


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)
