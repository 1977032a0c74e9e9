"""A look at JSON before it is parsed, since a value in memory costs many times its text."""

from lensq.protocol.errors import JobError

MAX_JSON_VALUES = 500_000


def check_values[Text: (bytes, str)](text: Text) -> None:
    """Marks inside strings count too: no model reads a prompt with so many."""
    if len(text) > MAX_JSON_VALUES:
        marks = (b",", b"[", b"{") if isinstance(text, bytes) else (",", "[", "{")
        if sum(map(text.count, marks)) > MAX_JSON_VALUES:
            message = f"a request may have {MAX_JSON_VALUES:,} commas and brackets at most"
            raise JobError("request_too_large", message)
