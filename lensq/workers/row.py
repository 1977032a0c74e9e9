"""One request on its way through a worker, with its images at hand."""

from typing import Literal

from lensq.media.source import ImageSource
from lensq.protocol.chat import ChatRequest, Detail
from lensq.protocol.format_hint import hint_for, label_hint_for, with_hint

Part = str | tuple[ImageSource, Detail, int | None]  # a text; or an image, and its max_pixels
Turn = tuple[Literal["system", "user", "assistant"], list[Part], str | None]  # and its reasoning


def turns_of(request: ChatRequest, images: list[ImageSource]) -> list[Turn]:
    """Plain tuples, which reach a preprocessor several times faster than the request would."""
    sources = iter(images)
    turns: list[Turn] = [
        (
            "system" if message.role == "developer" else message.role,
            [
                part.text
                if part.type == "text"
                else (next(sources), part.image_url.detail, part.max_pixels or request.max_pixels)
                for part in message.content
            ],
            message.reasoning_content,
        )
        for message in request.messages
    ]
    if hint := hint_for(request):
        _append(hint, next((x for x in reversed(turns) if x[0] == "user"), turns[-1])[1])
    return turns


def label_list_of(request: ChatRequest) -> str:
    """The end of the last user turn, if that is a list of the labels."""
    hint = label_hint_for(request)
    return hint.text if hint.lists else ""


def _append(hint: str, parts: list[Part]) -> None:
    """Templates differ in what they put between two texts, so the hint joins the last one."""
    if isinstance(parts[-1], str):
        parts[-1] = with_hint(parts[-1], hint)
    else:
        parts.append(hint)
