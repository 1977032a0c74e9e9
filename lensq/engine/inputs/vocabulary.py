"""Text to tokens and back, where a caller's text can never become a control token."""

import json
import re
import secrets
from collections.abc import Iterable
from functools import cached_property

from tokenizers import AddedToken, Tokenizer, decoders, normalizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from lensq.engine.checkpoint import Checkpoint

MOST_PREDICTED = 16_384  # tokens
_BYTES = {character: byte for byte, character in bytes_to_unicode().items()}
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")


class Vocabulary:
    """A checkpoint's tokenizer, in which exactly the control tokens are marked special."""

    def __init__(
        self, checkpoint: Checkpoint, more_end_tokens: tuple[str, ...] = (), size: int = 0
    ) -> None:
        """`size` is the number of the model's logits, where that is not the tokenizer's."""
        stored = json.loads(checkpoint.tokenizer.backend_tokenizer.to_str())
        added = stored["added_tokens"]
        more = {token["id"] for token in added if token["content"] in more_end_tokens}
        self.end_tokens = frozenset(checkpoint.end_tokens | more)
        for token in added:
            # Phi leaves </s> unmarked, and MiniCPM marks "!" because it pads with it.
            marked = token["special"] or token["id"] in self.end_tokens
            token["special"] = marked and len(token["content"]) > 1
        self.tokenizer = Tokenizer.from_str(
            json.dumps(stored | {"truncation": None, "padding": None})
        )
        self.size: int = size or self.tokenizer.get_vocab_size()
        self.controls = frozenset(x["id"] for x in added if x["special"]) | self.end_tokens
        self._said = dict.fromkeys(self.end_tokens, b"")
        self._added = {token["id"] for token in added}
        self._byte_level = isinstance(self.tokenizer.decoder, decoders.ByteLevel)

    def spell(self, token_id: int) -> bytes:
        """What a token stands for. Rows past the tokenizer's last id stand for nothing."""
        name: str = self.tokenizer.id_to_token(token_id) or ""
        if token_id in self._added:
            return name.encode()
        if self._byte_level:
            return bytes(_BYTES[character] for character in name)
        byte = _BYTE_TOKEN.fullmatch(name)
        return bytes.fromhex(byte[1]) if byte else name.replace("▁", " ").encode()

    def say(self, token_ids: Iterable[int], skip_special: bool = False) -> bytes:
        """What tokens add to an answer's text. Markup such as `<doctag>` stays; end tokens go."""
        said = self._said
        if skip_special:
            token_ids = [x for x in token_ids if x not in self.controls]
        return b"".join(
            [said[x] if x in said else said.setdefault(x, self.spell(x)) for x in token_ids]
        )

    def tokens_of(self, text: str) -> list[int]:
        """Text as the model would write it within an answer: no added space or control token."""
        return list(self._plain.encode(text).ids)

    def predicted_tokens(self, text: str) -> tuple[int, ...]:
        """A guess at an answer. It may hold markup, since the model alone chooses each token."""
        # Unlike `encode`, this lets other threads run.
        [encoded] = self.tokenizer.encode_batch_fast([text], add_special_tokens=False)
        return tuple(x for x in encoded.ids[:MOST_PREDICTED] if x < self.size)

    @cached_property
    def line_breaks(self) -> list[int]:
        """The tokens that spell one line break, or two."""
        return list(dict.fromkeys(self.tokens_of("\n\n") + self.tokens_of("\n")))

    @cached_property
    def drops_first_space(self) -> bool:
        """Sentencepiece starts every text with a space that is not part of it."""
        return bool(self.tokenizer.decode(self.tokens_of(" a")) == "a")

    @cached_property
    def _plain(self) -> Tokenizer:
        plain = Tokenizer(self.tokenizer.model)
        if self._byte_level:
            plain.pre_tokenizer = self.tokenizer.pre_tokenizer
        else:
            plain.normalizer = normalizers.Replace(" ", "▁")
        return plain


class Encoding:
    """Tokenizes text in which only the control tokens passed through `trust` count as such.

    The tokenizer is told to read every control token's name as plain text, and is given a secret
    alias for each. Trusted and untrusted text then go through it together, so tokens merge across
    their boundaries just as in the reference. Never reconfigured, so threads may share it.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        """Takes the vocabulary's tokenizer over."""
        self._tokenizer = vocabulary.tokenizer
        self.longest_token = max(map(len, self._tokenizer.get_vocab()))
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

    def trust(self, text: str) -> str:
        return self._names.sub(lambda name: self._aliases[name[0]], text)

    def encode(self, text: str, add_start: bool) -> list[int]:
        token_ids = self._tokenizer.encode(text, add_special_tokens=add_start).ids
        return [self._real_ids.get(token_id, token_id) for token_id in token_ids]
