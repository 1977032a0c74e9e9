"""The `LENSQ_*` environment variables."""

import base64
import ipaddress
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ByteSize,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    StringConstraints,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, SettingsConfigDict

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
LOCAL_TENANT = "_local"  # of a service without keys; no named tenant can be called so
HOUR = 3600

TenantName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$")]
HostAndPort = Annotated[str, StringConstraints(pattern=r"^[^/\s]+:[0-9]{1,5}$")]
S3Prefix = Annotated[str, StringConstraints(pattern=r"^s3://[^/]+")]


def _is_webhook_secret(secret: SecretStr) -> SecretStr:
    before, _, key = secret.get_secret_value().partition("whsec_")
    if before or not base64.b64decode(key, validate=True):
        raise ValueError("it must be whsec_ and then a random key in base64")
    return secret


WebhookSecret = Annotated[SecretStr, AfterValidator(_is_webhook_secret)]


def default_data_dir() -> Path:
    return Path.home() / ".local" / "share" / "lensq"


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class Tenant(BaseModel):
    model_config = ConfigDict(extra="forbid")

    api_keys: list[Annotated[SecretStr, Field(min_length=1)]]
    webhook_secret: WebhookSecret | None = None
    s3_prefixes: list[S3Prefix] = []


class EcsService(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: str
    min_workers: NonNegativeInt = 0
    max_workers: PositiveInt

    @model_validator(mode="after")
    def _bounds_are_in_order(self) -> Self:
        if self.min_workers > self.max_workers:
            raise ValueError("min_workers is more than max_workers")
        return self


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="LENSQ_", env_ignore_empty=True, hide_input_in_errors=True
    )

    store: str | None = None
    redis_url: str | None = None
    models: list[str] = Field(default=[DEFAULT_MODEL], min_length=1)
    tenants: dict[TenantName, Tenant] | None = None
    webhook_secret: WebhookSecret | None = None  # of the one tenant of a service without keys
    trusted_hosts: list[HostAndPort] = []
    s3_events_queue_url: str | None = None
    deadline_seconds: PositiveFloat = 24 * HOUR
    retention_seconds: PositiveFloat = 7 * 24 * HOUR
    bulk_retention_seconds: PositiveFloat = 30 * 24 * HOUR
    claim_seconds: PositiveFloat = 20
    recovery_seconds: PositiveFloat = 10
    grace_seconds: NonNegativeFloat = 20
    keep_alive_seconds: PositiveInt = 75
    max_open_jobs: PositiveInt = 100_000
    max_open_batches: PositiveInt = 5000
    health_port: Annotated[int, Field(ge=1, le=65535)] | None = None
    log_format: Literal["text", "json"] = "text"
    ecs_cluster: str = "default"
    ecs_services: dict[str, EcsService] = {}  # by model
    drain_seconds: PositiveFloat = 1800
    idle_seconds: NonNegativeFloat = 300
    device: str = "auto"
    kv_cache_bytes: ByteSize | None = None
    step_tokens: PositiveInt | None = None
    max_pixels: PositiveInt | None = None
    drafts: bool = True

    @field_validator("store")
    @classmethod
    def _store_is_s3_or_a_folder(cls, store: str | None) -> str | None:
        if store and "://" in store and not store.startswith("s3://"):
            raise ValueError("it must be s3://bucket/prefix or a folder")
        return store

    @field_validator("redis_url")
    @classmethod
    def _redis_url_has_a_scheme(cls, url: str | None) -> str | None:
        if url and not url.startswith(("redis://", "rediss://", "unix://")):
            raise ValueError("it must start with redis://, rediss:// or unix://")
        return url

    @field_validator("tenants")
    @classmethod
    def _each_key_has_one_tenant(cls, tenants: dict[str, Tenant] | None) -> object:
        owners: dict[SecretStr, str] = {}
        for name, tenant in (tenants or {}).items():
            for key in tenant.api_keys:
                if owners.setdefault(key, name) != name:
                    raise ValueError(f"tenants {owners[key]} and {name} share an API key")
        return tenants

    @field_validator("ecs_services")
    @classmethod
    def _only_served_models_scale(cls, services: dict[str, object], info: ValidationInfo) -> object:
        if unserved := sorted({*services} - {*info.data.get("models", services)}):
            raise ValueError(f"{unserved[0]} is not in LENSQ_MODELS")
        return services

    def secret_of(self, tenant: str) -> SecretStr | None:
        if self.tenants is None:
            return self.webhook_secret
        return self.tenants[tenant].webhook_secret if tenant in self.tenants else None

    def served(self, model: str | None) -> str | None:
        """The entry of `models` that a caller means, with or without its revision."""
        if model is None:
            return self.models[0]
        if model in self.models:
            return model
        return next((entry for entry in self.models if entry.rpartition("@")[0] == model), None)
