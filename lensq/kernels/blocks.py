"""Sizes that the scheduler and the checkpoint reader need too, so this module imports no torch."""

BLOCK_TOKENS = 16  # in a KV block
AWQ_GROUP_SIZES = (32, 64, 128)


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)
