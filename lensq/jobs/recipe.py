"""What to ask of every file."""

from pydantic import BaseModel, ConfigDict, Field

from lensq.jobs.request import ChatRequest, Detail, MaxPixels

DEFAULT_PROMPT = "Describe this image."


class Recipe(BaseModel):
    model_config = ConfigDict(extra="forbid")

    prompt: str = Field(default=DEFAULT_PROMPT, max_length=2**24)
    detail: Detail = "auto"
    max_tokens: int | None = Field(default=None, ge=1)
    max_pixels: MaxPixels = None

    def request(self, url: str) -> ChatRequest:
        content = [
            {"type": "image_url", "image_url": {"url": url, "detail": self.detail}},
            {"type": "text", "text": self.prompt},
        ]
        limits = self.model_dump(include={"max_tokens", "max_pixels"})
        return ChatRequest.model_validate(
            {"messages": [{"role": "user", "content": content}], **limits}
        )
