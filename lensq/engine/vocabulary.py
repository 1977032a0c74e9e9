"""Text to tokens and back, where a caller's text can never become a control token."""

import re
import secrets

from tokenizers import AddedToken, Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from lensq.engine.checkpoint import Checkpoint

_BYTES = {character: byte for byte, character in bytes_to_unicode().items()}


class Encoding:
    """Tokenizes text in which only the control tokens passed through `trust` count as such.

    The tokenizer is told to read every control token's name as plain text, and is given a secret
    alias for each. Trusted and untrusted text then go through it together, so tokens merge across
    their boundaries just as in the reference. Never reconfigured, so threads may share it.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._tokenizer = Tokenizer.from_str(checkpoint.tokenizer.backend_tokenizer.to_str())
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = True
        added = self._tokenizer.get_added_tokens_decoder()
        controls = {token_id: token for token_id, token in added.items() if token.special}
        secret = secrets.token_hex(16)
        self._aliases = {token.content: f"\ue000{secret}{n}\ue001" for n, token in controls.items()}
        self._tokenizer.add_tokens(
            [
                AddedToken(
                    self._aliases[token.content],
                    lstrip=token.lstrip,
                    rstrip=token.rstrip,
                    normalized=token.normalized,
                )
                for token in controls.values()
            ]
        )
        self._real_ids = {
            self._tokenizer.token_to_id(self._aliases[token.content]): token_id
            for token_id, token in controls.items()
        }
        longest_first = sorted(self._aliases, key=len, reverse=True)
        self._names = re.compile("|".join(map(re.escape, longest_first)))
        self.longest_token = max(map(len, checkpoint.tokenizer.get_vocab()))

    def trust(self, text: str) -> str:
        return self._names.sub(lambda name: self._aliases[name[0]], text)

    def encode(self, text: str, add_start: bool) -> list[int]:
        token_ids = self._tokenizer.encode(text, add_special_tokens=add_start).ids
        return [self._real_ids.get(token_id, token_id) for token_id in token_ids]


def token_bytes(tokenizer: Tokenizer, token_id: int) -> bytes:
    """What a byte-level BPE token stands for. Rows past the tokenizer's last id are empty."""
    name: str = tokenizer.id_to_token(token_id) or ""
    try:
        return bytes(_BYTES[character] for character in name)
    except KeyError:  # an added token, which is spelled as plain text
        return name.encode()
