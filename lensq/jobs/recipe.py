"""What to ask of every file."""

from pydantic import BaseModel, ConfigDict, Field

from lensq.jobs.request import ChatRequest, Detail

DEFAULT_PROMPT = "Describe this image."


class Recipe(BaseModel):
    model_config = ConfigDict(extra="forbid")

    prompt: str = DEFAULT_PROMPT
    detail: Detail = "auto"
    max_tokens: int | None = Field(default=None, ge=1)

    def request(self, url: str) -> ChatRequest:
        content = [
            {"type": "image_url", "image_url": {"url": url, "detail": self.detail}},
            {"type": "text", "text": self.prompt},
        ]
        return ChatRequest.model_validate(
            {"messages": [{"role": "user", "content": content}], "max_tokens": self.max_tokens}
        )
