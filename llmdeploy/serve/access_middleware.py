"""Decides who may reach the server, from a request's Host, Origin and API key."""

import ipaddress
import os
import secrets
import socket
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from llmdeploy.serve.http_errors import HttpError, error_response
from llmdeploy.spec.recipe import ServingInterface, is_loopback

# Under this name, the ASGI scope records which of the API keys the request gave.
API_KEY_INDEX = "llmdeploy.key_index"


class AccessMiddleware:
    """Authenticates requests, and refuses those that a foreign web page sends.

    Any page in the user's browser can send to this port, which the check of Origin stops. It can
    also point its own name at this address (DNS rebinding), which the check of Host stops.
    """

    def __init__(
        self,
        app: ASGIApp,
        serving: ServingInterface,
        api_keys: Sequence[str],
        public_paths: Collection[str],
    ) -> None:
        """`public_paths` need no API key."""
        self._serving = serving
        self._public_paths = public_paths
        self._api_keys = [os.fsencode(key) for key in api_keys]
        self._host_patterns = {name.lower() for name in (*serving.allowed_hosts, serving.host)}
        if not is_loopback(serving.host):
            self._host_patterns.add(socket.gethostname().lower())
        self._origins = {origin.lower().rstrip("/") for origin in serving.allowed_origins}
        # Only an origin that has passed the check gets this far, so CORS may allow them all.
        self._app = CORSMiddleware(
            app, allow_origin_regex=".*", allow_methods=["*"], allow_headers=["*"]
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._check_access(scope) if scope["type"] == "http" else None
        if error:
            await error_response(error)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _check_access(self, scope: Scope) -> HttpError | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        origin = headers.get("origin")
        if not self._is_allowed_host(_hostname(f"//{host}")):
            return HttpError(403, "this Host is not allowed; add it to serving.allowed_hosts")
        if origin is not None and not self._is_allowed_origin(origin.lower(), host.lower()):
            return HttpError(403, "this Origin is not allowed; add it to serving.allowed_origins")
        is_preflight = scope["method"] == "OPTIONS"
        if not self._api_keys or scope["path"] in self._public_paths or is_preflight:
            return None
        key_index = self._find_api_key(headers)
        if key_index is None:
            return HttpError(401, "the API key is missing or wrong")
        scope[API_KEY_INDEX] = key_index
        return None

    def _find_api_key(self, headers: Headers) -> int | None:
        """Returns the index of the key that OpenAI's or Anthropic's header holds."""
        bearer_token = headers.get("authorization", "").partition(" ")[2]
        for candidate in (bearer_token, headers.get("x-api-key", "")):
            for index, key in enumerate(self._api_keys):
                if secrets.compare_digest(candidate.encode("latin-1"), key):
                    return index
        return None

    def _is_allowed_host(self, name: str) -> bool:
        if is_loopback(name) or any(fnmatchcase(name, pattern) for pattern in self._host_patterns):
            return True
        # Only a name can be rebound, so a server that listens on the network takes any address.
        return _is_ip_address(name) and not is_loopback(self._serving.host)

    def _is_allowed_origin(self, origin: str, host: str) -> bool:
        is_same_origin = origin.partition("://")[2] == host
        is_listed = origin in self._origins or "*" in self._origins
        return is_loopback(_hostname(origin)) or is_same_origin or is_listed


def _hostname(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _is_ip_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
