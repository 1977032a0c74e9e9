"""One row of a batch or of a run."""

from pydantic import BaseModel

from lensq.protocol.chat import ChatRequest
from lensq.protocol.errors import JobError, Problem
from lensq.protocol.recipe import Recipe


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
