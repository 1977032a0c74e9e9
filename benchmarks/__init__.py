"""Speed and memory beside a peer, and the check for a GPU host."""
