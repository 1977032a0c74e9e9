"""What every command does first."""

import signal
from collections.abc import Callable
from pathlib import Path

from pydantic import ValidationError
from pydantic_core import from_json
from pydantic_settings import SettingsError

from lensq.infra.settings import Settings, is_loopback
from lensq.protocol.errors import JobError, describe
from lensq.protocol.recipe import Recipe, json_text
from lensq.workers.model_choice import ModelChoice


class CommandError(Exception):
    """The command cannot run as given."""


def read_settings() -> Settings:
    try:
        return Settings()
    except SettingsError as error:
        raise CommandError(f"a setting that is a list or a table must be JSON: {error}") from error
    except ValidationError as error:
        first = error.errors()[0]
        name, *inside = map(str, first["loc"])
        raise CommandError(
            f"{'.'.join([f'LENSQ_{name.upper()}', *inside])}: {first['msg']}"
        ) from None


def read_recipe(schema: Path | None, template_kwargs: str | None, **options: object) -> Recipe:
    try:
        if template_kwargs is not None:
            options["chat_template_kwargs"] = from_json(template_kwargs.encode())
    except ValueError as error:
        raise CommandError(f"--chat-template-kwargs is not JSON: {error}") from None
    try:
        options["schema"] = schema and from_json(json_text(schema.read_bytes()))
        if schema and options["schema"] is None:
            raise ValueError("it is null")
    except (JobError, ValueError) as error:
        raise CommandError(f"{schema} is not a JSON schema: {error}") from None
    try:
        return Recipe.model_validate({name: x for name, x in options.items() if x is not None})
    except ValidationError as error:
        refusal = describe(error.errors()[0])
        option = str(refusal.param).partition("[")[0].replace("_", "-").replace("labels", "label")
        message = refusal.message.removeprefix(f"{refusal.param}: ")
        raise CommandError(f"--{option}: {message}" if refusal.param else message) from None


def choose_model(
    settings: Settings,
    model: str | None,
    device: str | None,
    dtype: str,
    quantize: str | None = None,
) -> ModelChoice:
    name, device = settings.served(model) or str(model), device or settings.device
    limits = settings.model_dump(include={"kv_cache_bytes", "step_tokens", "max_pixels", "drafts"})
    try:
        return ModelChoice(model=name, device=device, dtype=dtype, quantize=quantize, **limits)
    except ValueError as error:
        raise CommandError(error) from None


def require_keys_or_loopback(settings: Settings, host: str) -> None:
    if settings.tenants is None and not is_loopback(host):
        raise CommandError(f"serving on {host} needs API keys: set LENSQ_TENANTS")


def on_stop_signal(action: Callable[[], object]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: action())
