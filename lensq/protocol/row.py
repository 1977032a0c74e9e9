"""One row of a batch or of a run."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from lensq.protocol.chat import ChatRequest
from lensq.protocol.errors import JobError, Problem
from lensq.protocol.recipe import Recipe

MAX_ROWS = 50_000_000


class BatchRow(BaseModel):
    """A chat request, an image to put the recipe to, or the reason why it is neither."""

    line: int  # in the file, or the place in a listing; no two rows share one
    custom_id: str | None = None
    body: ChatRequest | None = None
    image_url: str | None = None
    problem: Problem | None = None
    version: str | None = None  # of the S3 object, which must not have changed since
    pages: list[int] | None = None  # only these pages of a document

    def request(self, recipe: Recipe | None) -> ChatRequest:
        if self.body:
            return self.body
        assert recipe
        assert self.image_url is not None
        return recipe.request(self.image_url)

    def refused(self, error: JobError) -> BatchRow:
        return self.model_copy(update={"body": None, "problem": error.problem})


class NamedRow(BaseModel):
    """All that is read of a row that is refused."""

    custom_id: str = Field(min_length=1, max_length=4096)


class InputRow(NamedRow):
    """A row as a caller writes it in a table of any format."""

    model_config = ConfigDict(extra="forbid")

    method: Literal["POST", "post"] = "POST"
    url: Literal["/v1/chat/completions"] = "/v1/chat/completions"
    body: ChatRequest | None = None
    image_url: str | None = None

    @model_validator(mode="after")
    def _asks_one_thing(self) -> Self:
        if (self.body is None) == (self.image_url is None):
            raise ValueError("a row needs either body or image_url")
        if self.body and (self.body.stream or self.body.webhook_url):
            raise ValueError("a row of a batch can have neither stream nor webhook_url")
        return self

    def numbered(self, line: int) -> BatchRow:
        return BatchRow(
            line=line, custom_id=self.custom_id, body=self.body, image_url=self.image_url
        )
