"""Why a request was refused or a job failed."""

from pydantic import BaseModel


class Problem(BaseModel):
    code: str
    message: str


class JobError(Exception):
    """Final: trying the same again would not help. The message is meant for the caller."""

    def __init__(self, code: str, message: str, param: str | None = None) -> None:
        super().__init__(code, message, param)
        self.code, self.message, self.param = code, message, param

    def __str__(self) -> str:
        return self.message

    def at(self, place: str) -> "JobError":
        """The same error, naming the part of the request that caused it."""
        return JobError(self.code, f"{place}: {self.message}", place)

    @property
    def problem(self) -> Problem:
        return Problem(code=self.code, message=self.message)
