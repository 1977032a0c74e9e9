"""Who is calling."""

import hashlib
from urllib.parse import urlsplit

from fastapi import Request

from lensq.infra.settings import LOCAL_TENANT, Settings, is_loopback
from lensq.protocol.errors import JobError


class Access:
    def __init__(self, settings: Settings) -> None:
        self._keyless = settings.tenants is None
        # Keys are looked up by digest, so the time that takes says nothing about them.
        self._tenants = {
            _digest(key.get_secret_value()): name
            for name, tenant in (settings.tenants or {}).items()
            for key in tenant.api_keys
        }

    def tenant(self, request: Request) -> str:
        if self._keyless:
            _require_local(request)
            return LOCAL_TENANT
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        tenant = self._tenants.get(_digest(key.strip())) if scheme.lower() == "bearer" else None
        if tenant is None:
            raise JobError("invalid_api_key", "send a valid key as 'Authorization: Bearer <key>'")
        return tenant


def _require_local(request: Request) -> None:
    """A web page can make its visitor's browser call loopback, under the page's name or origin."""
    host, origin = request.headers.get("host", ""), request.headers.get("origin")
    try:
        local = is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        local = False
    if not local or origin not in (None, f"http://{host}"):
        raise JobError("foreign_origin", "without LENSQ_TENANTS, only local callers are served")


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
