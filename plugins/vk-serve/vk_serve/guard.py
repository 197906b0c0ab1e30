"""Decides who may use the server."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from vk_serve.errors import ApiError
from vk_serve.relay import refusal

# Public DNS resolves no name that ends so. Docker's host.docker.internal is among them.
_PRIVATE_DOMAINS = (".localhost", ".internal")


@dataclass(frozen=True)
class Access:
    api_key: str | None = field(default=None, repr=False)
    origins: Sequence[str] = ()  # of the web pages that may use the server; "*" for all
    hosts: Sequence[str] = ()  # further names by which clients may reach it


class Guard:
    """ASGI middleware that checks a request's headers, and leaves its reply alone."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access
        self._key = None if access.api_key is None else hashlib.sha256(access.api_key.encode()).digest()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._problem(Headers(scope=scope), scope["path"])
        await (refusal(error) if error else self._app)(scope, receive, send)

    def _problem(self, headers: Headers, path: str) -> ApiError | None:
        # CORS only hides the reply from a page. Its form or plain POST would still run, but always names its origin.
        if "origin" in headers and not {"*", headers["origin"]} & set(self._access.origins):
            return ApiError("Web pages of this origin may not use the server. Start it with --allow-origin.", 403)
        if path == "/health":
            return None
        if self._key is None:
            if self._is_own_name(headers.get("host", "localhost")):
                return None
            return ApiError("The server does not go by this host name. Start it with --allow-host or --api-key.", 403)
        scheme, _, key = headers.get("authorization", "").partition(" ")
        # Digests have one length, so the time that this takes tells nothing of the key.
        is_right = hmac.compare_digest(hashlib.sha256(key.strip().encode("latin-1")).digest(), self._key)
        if is_right and scheme.lower() == "bearer":
            return None
        return ApiError("The API key is missing or wrong. Send it as a Bearer token.", 401, code="invalid_api_key")

    def _is_own_name(self, host: str) -> bool:
        """A page can point its own domain at this machine, and so pass as the same origin (DNS rebinding)."""
        name = re.sub(r":\d*$", "", host).strip("[]").removesuffix(".").lower()
        if name in ("localhost", *self._access.hosts) or name.endswith(_PRIVATE_DOMAINS):
            return True
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return False
        return True
