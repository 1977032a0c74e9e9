"""Sizes that the scheduler and the checkpoint reader need too, so this module imports no torch."""

BLOCK_TOKENS = 16  # in a KV block
AWQ_GROUP_SIZES = (32, 64, 128)


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def cache_shape(blocks: int, kv_heads: int, head_size: int) -> tuple[int, ...]:
    """One layer's KV cache: keys at index 0, values at 1. Unwritten slots may hold NaN."""
    return (2, blocks, kv_heads, BLOCK_TOKENS, head_size)
