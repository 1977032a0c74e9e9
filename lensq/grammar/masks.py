"""Token masks that hold an answer to a JSON schema."""

from functools import cached_property, lru_cache

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from lensq.engine.inputs.vocabulary import Vocabulary
from lensq.engine.request import RequestError
from lensq.grammar.schemas import LIMITS, grammar_of, refusal
from lensq.protocol.errors import JobError

CACHED = 32


class SchemaMask:
    """The engine's `TokenMask`."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher
        # Drafts are tried on a second matcher, so that an error there cannot fail the answer.
        self._scout: LLMatcher | None = None

    def allowed(self) -> bytes:
        bits = self._matcher.compute_bitmask()
        self._check()
        return bits

    def take(self, token_id: int) -> bool:
        self._matcher.consume_token(token_id)
        self._check()
        if self._scout:
            self._scout.consume_token(token_id)
        return self._matcher.is_stopped()

    def ahead(self, drafts: list[int]) -> list[bytes]:
        if not self._scout or self._scout.is_error():
            self._scout = self._matcher.deep_copy()
        scout, masks, taken = self._scout, [], 0
        for draft in drafts[: scout.validate_tokens(drafts)]:
            taken += scout.consume_token(draft)
            if scout.is_stopped():
                break
            bits = scout.compute_bitmask()
            masks += [] if scout.is_error() else [bits]
        scout.rollback(taken)
        return masks

    def forced(self) -> list[int]:
        return self._matcher.compute_ff_tokens()

    def copy(self) -> SchemaMask:
        return SchemaMask(self._matcher.deep_copy())

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error()
            error = refusal("no JSON satisfies it" if cause.startswith("NoExtension") else cause)
            raise RequestError(error.code, error.message)


class Grammars:
    """Compiles and caches schemas. Compiling is slow, so keep it off the engine's thread."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._compiled = lru_cache(CACHED)(self._compile)

    def mask(self, schema: bytes, tenant: str = "") -> SchemaMask:
        """Raises `RequestError`, whatever goes wrong."""
        try:
            return self._compiled(schema, tenant).copy()
        except (JobError, RequestError) as error:
            raise RequestError(error.code, error.message) from None
        except Exception as error:
            message = f"compiling the schema failed: {type(error).__name__}: {error}"
            raise RequestError("engine_error", message) from error

    def _compile(self, schema: bytes, _tenant: str) -> SchemaMask:
        grammar = grammar_of(schema)
        mask = SchemaMask(LLMatcher(self._tokenizer, grammar, log_level=0, limits=LIMITS))
        mask.allowed()  # a schema that nothing satisfies fails here
        return mask

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        tokens = TokenizerWrapper(_Tokens(self._vocabulary))
        return LLTokenizer(tokens, eos_token=sorted(self._vocabulary.end_tokens))


class _Tokens:
    """A vocabulary as llguidance reads one. It allows no special token, and none that is empty."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.eos_token_id = min(vocabulary.end_tokens)
        self.tokens = [vocabulary.spell(token_id) for token_id in range(vocabulary.size)]
        self.special_token_ids = sorted(vocabulary.controls)
        self._vocabulary = vocabulary

    def __call__(self, text: bytes) -> list[int]:
        return self._vocabulary.tokens_of(text.decode())
