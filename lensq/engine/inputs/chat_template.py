"""Render a checkpoint's chat template, which sees stand-ins in place of the caller's text."""

import inspect
import re
import secrets
from typing import Any

from lensq.engine.checkpoint import Checkpoint
from lensq.engine.request import THINK_CLOSE, THINK_OPEN, RequestError, Thinking

_SECRET = secrets.token_hex(16)
_STAND_IN = re.compile(rf"{_SECRET}(\d+)\.")
_THINK_MARKER = re.compile(f"({THINK_OPEN}|{THINK_CLOSE})")
_PLAIN_WORDS = re.compile(r"[\w -]*")  # which a template may compare, and which hold no marker


class StandIns:
    """The texts of one conversation."""

    def __init__(self) -> None:
        self._texts: list[str] = []
        self._required: set[int] = set()

    def hide(self, text: str, required: bool = True) -> str:
        """Swap a text for its stand-in. White space at its ends stays, for templates that trim."""
        if not (core := text.strip()):
            return text
        if required:
            self._required.add(len(self._texts))
        self._texts.append(core)
        before, _, after = text.partition(core)
        return f"{before}{_SECRET}{len(self._texts) - 1}.{after}"

    def any_missing_from(self, rendered: str) -> bool:
        return not self._required <= set(map(int, _STAND_IN.findall(rendered)))

    def restore(self, rendered: str) -> str:
        return _STAND_IN.sub(lambda number: self._texts[int(number[1])], rendered)


class ChatTemplate:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._tokenizer, self._source = checkpoint.tokenizer, checkpoint.chat_template
        self._strips_reasoning = THINK_CLOSE in self._source
        self._has_think_token = THINK_OPEN in self._tokenizer.get_added_vocab()
        self._names = set(re.findall(r"\w+", self._source))
        ours = inspect.signature(self._tokenizer.apply_chat_template).parameters
        self._reserved = {"messages", *ours, *self._tokenizer.SPECIAL_TOKENS_ATTRIBUTES}

    def hide(self, text: str, role: str, stand_ins: StandIns) -> str:
        """An earlier answer's reasoning markers stay visible, so the template can cut at them."""
        if role != "assistant" or not (self._strips_reasoning and THINK_CLOSE in text):
            return stand_ins.hide(text)
        *earlier, answer = _THINK_MARKER.split(text, maxsplit=64)
        pieces = (x if n % 2 else stand_ins.hide(x, required=False) for n, x in enumerate(earlier))
        return "".join(pieces) + stand_ins.hide(answer)

    def options(self, kwargs: dict[str, Any], stand_ins: StandIns) -> dict[str, Any]:
        """`chat_template_kwargs` as the template gets them. Raises `RequestError`."""
        for name, value in kwargs.items():
            param = f"chat_template_kwargs.{name[:64]}"
            if name in self._reserved:
                raise RequestError("unsupported_parameter", f"lensq sets {param} itself")
            if value and name not in self._names:
                message = f"the model's chat template does not read {param}"
                raise RequestError("unsupported_parameter", message)
        return {name: _hidden(x, stand_ins) for name, x in kwargs.items() if name in self._names}

    def render(self, conversation: list[Any], options: dict[str, Any]) -> str:
        try:
            rendered: str = self._tokenizer.apply_chat_template(
                conversation,
                chat_template=self._source,
                add_generation_prompt=True,
                tokenize=False,
                **options,
            )
        except Exception as error:  # a template is a program, and may raise anything
            message = f"the model's chat template refuses these messages: {error}"
            raise RequestError("invalid_messages", message) from error
        return rendered

    def thinking_after(self, rendered: str) -> Thinking | None:
        if (trimmed := rendered.rstrip()).endswith(THINK_OPEN):
            return "begun"
        return "optional" if self._has_think_token and not trimmed.endswith(THINK_CLOSE) else None


def _hidden(value: Any, stand_ins: StandIns) -> Any:
    if isinstance(value, dict):
        return {_hidden(name, stand_ins): _hidden(x, stand_ins) for name, x in value.items()}
    if isinstance(value, list):
        return [_hidden(x, stand_ins) for x in value]
    if isinstance(value, str) and not _PLAIN_WORDS.fullmatch(value):
        return stand_ins.hide(value, required=False)
    return value
