"""From sampled tokens to an answer."""
