"""Start jobs and batches on a server, and find them again."""

import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, Self, TypedDict, Unpack
from urllib.parse import quote

from pydantic import ValidationError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core.core_schema import DecimalSchema

from lensq.client.answer import SchemaLike
from lensq.client.batch import Batch
from lensq.client.connection import Connection
from lensq.client.errors import RefusedError
from lensq.client.images import Picture, is_url, name_of, url_of
from lensq.client.job import Job
from lensq.protocol.chat import Detail
from lensq.protocol.decimals import limit_decimal
from lensq.protocol.errors import describe
from lensq.protocol.recipe import Recipe

DEFAULT_URL = "http://127.0.0.1:8000"
RETRY_SECONDS = 120

Inputs = str | os.PathLike[str] | Iterable[Picture | dict[str, Any]]


class RecipeFields(TypedDict, total=False):
    prompt: str
    schema: SchemaLike
    labels: list[str]
    model: str
    detail: Detail
    max_tokens: int
    max_pixels: int
    format_hint: bool
    skip_special_tokens: bool
    chat_template_kwargs: dict[str, Any]
    repetition_penalty: float
    output: str
    webhook_url: str


class _WithDecimalLimits(GenerateJsonSchema):
    """From 2.14 on, pydantic's own schema lets a `Decimal` be any number or any string."""

    def decimal_schema(self, schema: DecimalSchema) -> dict[str, Any]:
        written = super().decimal_schema(schema)
        limit_decimal(written, schema.get("max_digits"), schema.get("decimal_places"))
        return written


class Client:
    """Threads may share one. Methods raise `LensqError`, and `OSError` for a local file."""

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        retry_seconds: float = RETRY_SECONDS,
    ) -> None:
        url = url or os.environ.get("LENSQ_URL") or DEFAULT_URL
        api_key = api_key or os.environ.get("LENSQ_API_KEY")
        self._connection = Connection(url, api_key, retry_seconds)
        self.url = self._connection.url

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.http.close()

    def submit(
        self,
        image: Picture,
        *,
        metadata: dict[str, str] | None = None,
        idempotency_key: str | None = None,
        prediction: str | None = None,
        **recipe: Unpack[RecipeFields],
    ) -> Job:
        """Returns once the server has accepted it."""
        checked = _checked(recipe)
        if checked.output:
            raise RefusedError("unsupported_parameter", "only a batch can have an output")
        body = checked.request(self._url_of(image)).model_dump(exclude_unset=True)
        body |= checked.model_dump(include={"model", "webhook_url"}) | {"metadata": metadata}
        if prediction is not None:
            body["prediction"] = {"type": "content", "content": prediction}
        made = self._connection.create("/jobs", body, idempotency_key)
        return Job(self._connection, made, recipe.get("schema"))

    def submit_batch(
        self,
        inputs: Inputs,
        *,
        metadata: dict[str, str] | None = None,
        completion_window: str | None = None,
        **recipe: Unpack[RecipeFields],
    ) -> Batch:
        """Of an S3 prefix, a folder, a .jsonl or its file id; or of any images and rows."""
        body = {"recipe": _checked(recipe).model_dump(exclude_none=True), "metadata": metadata}
        window = {"completion_window": completion_window} if completion_window else {}
        skipped: list[str] = []
        made = self._connection.create("/batches", body | window | self._input_of(inputs, skipped))
        batch = Batch(self._connection, made, recipe.get("schema"))
        batch.skipped = skipped
        return batch

    def job(self, job_id: str, schema: SchemaLike | None = None) -> Job:
        """Give its `schema` again to have the answer's `json` and `parsed`."""
        return Job(self._connection, self._get("/jobs", job_id), schema)

    def batch(self, batch_id: str, schema: SchemaLike | None = None) -> Batch:
        return Batch(self._connection, self._get("/batches", batch_id), schema)

    def batches(self) -> Iterator[Batch]:
        """Newest first."""
        after: dict[str, str] | None = {}
        while after is not None:
            page = self._connection.call("GET", "/batches", params=after).json()
            yield from (Batch(self._connection, state, None) for state in page["data"])
            after = {"after": page["last_id"]} if page["has_more"] else None

    def model(self, name: str | None = None) -> str:
        """The full name of a model that the server has, or of its default."""
        found = self._get("/models", name)
        return str((found["data"][0] if name is None else found)["id"])

    def _get(self, folder: str, name: str | None) -> Any:
        path = folder if name is None else f"{folder}/{quote(name or ' ', safe='')}"
        return self._connection.call("GET", path).json()

    def _input_of(self, inputs: Inputs, skipped: list[str]) -> dict[str, str]:
        """What is passed over in a local folder is added to `skipped`."""
        if isinstance(inputs, str) and is_url(inputs):
            return {"input_file_id" if inputs.startswith("file-") else "input_url": inputs}
        if isinstance(inputs, str | os.PathLike):
            from lensq.data.sources.formats import is_table  # it loads boto3

            if is_table((path := Path(inputs)).name):
                with path.open("rb") as file:
                    return {"input_file_id": self._upload(file, "batch", path.suffix)}
            inputs = _files_in(path, skipped)
        with tempfile.TemporaryFile() as rows:
            for place, row in enumerate(inputs):
                if not isinstance(row, dict):
                    row = {"custom_id": name_of(row, place), "image_url": self._url_of(row)}
                elif "image" in row:
                    row = {**row}
                    row["image_url"] = self._url_of(row.pop("image"))
                rows.write(json.dumps(row).encode() + b"\n")
            if not rows.tell():
                raise RefusedError("invalid_request", "there are no images or rows to send")
            return {"input_file_id": self._upload(rows, "batch")}

    def _url_of(self, image: Picture) -> str:
        return url_of(image, lambda file: self._upload(file, "vision"))

    def _upload(self, content: IO[bytes], purpose: str, suffix: str = "") -> str:
        """A try whose answer is lost leaves a spare file, until that expires."""
        form = {"data": {"purpose": purpose}, "files": {"file": (purpose + suffix, content)}}
        return str(self._connection.call("POST", "/files", None, **form).json()["id"])


def _files_in(path: Path, skipped: list[str]) -> list[Path]:
    """A link in the folder that leads nowhere has nothing to upload, so it is skipped too."""
    from lensq.data.sources.folder import FolderSource

    source, files = FolderSource(path), []
    for file in (Path(str(row.image_url)) for row in source.rows()):
        if file == path or file.exists():
            files.append(file)
        else:
            skipped.append(str(file))
    skipped += source.skipped_paths
    return files


def _checked(fields: RecipeFields) -> Recipe:
    given: dict[str, object] = {name: x for name, x in fields.items() if x is not None}
    if isinstance(schema := fields.get("schema"), type):
        given["schema"] = schema.model_json_schema(schema_generator=_WithDecimalLimits)
    try:
        return Recipe.model_validate(given)
    except ValidationError as error:
        refusal = describe(error.errors()[0])
        raise RefusedError(refusal.code, refusal.message) from None
