"""Where in S3 a tenant may read and write."""

from lensq.infra.s3 import S3Path
from lensq.infra.settings import LOCAL_TENANT, Settings
from lensq.protocol.errors import JobError


class Grants:
    def __init__(self, settings: Settings, tenant: str) -> None:
        known = (settings.tenants or {}).get(tenant)
        self._anywhere = settings.tenants is None and tenant == LOCAL_TENANT
        self._granted = [_parts(S3Path.parse(x)) for x in known.s3_prefixes] if known else []
        store = settings.store or ""
        self._store = _parts(S3Path.parse(store)) if is_s3(store) else None

    def cover(self, path: S3Path) -> bool:
        """Some servers resolve dots and doubled slashes, so it must pass on either reading."""
        literal = [path.bucket, *path.key.split("/")]
        granted = self._anywhere or any(literal[: len(x)] == x for x in self._granted)
        plain = path.bucket and ":" not in path.bucket and not {".", ".."} & set(literal)
        return bool(granted and plain and not self.in_store(path))

    def require(self, url: str) -> S3Path:
        """Raises `JobError` unless a batch may read from there."""
        if not self.cover(path := S3Path.parse(url)):
            raise JobError("s3_forbidden", f"{path} is outside this tenant's S3 prefixes")
        return path

    def in_store(self, path: S3Path) -> bool:
        return self._store is not None and _parts(path)[: len(self._store)] == self._store


def tenants_granted(settings: Settings, path: S3Path) -> list[str]:
    tenants = [LOCAL_TENANT] if settings.tenants is None else settings.tenants
    return [tenant for tenant in tenants if Grants(settings, tenant).cover(path)]


def is_s3(url: str) -> bool:
    return url[:5].lower() == "s3://"


def _parts(path: S3Path) -> list[str]:
    return [part for part in (path.bucket, *path.key.split("/")) if part]
