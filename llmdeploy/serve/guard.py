"""Who may reach the server: the Host and Origin of a request, and its API key."""

from __future__ import annotations

import ipaddress
import os
import secrets
import socket
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from llmdeploy.serve.bodies import Refusal, explain
from llmdeploy.spec.recipe import Interface, is_loopback

KEY_INDEX = "llmdeploy.key_index"  # in the ASGI scope: which of the API keys the request gave


class Guard:
    """Any web page can send to this port, or point its own name here. Both are refused."""

    def __init__(
        self, app: ASGIApp, serving: Interface, keys: Sequence[str], public: Collection[str]
    ) -> None:
        self._serving, self._public = serving, public
        self._keys = [os.fsencode(key) for key in keys]
        self._names = {name.lower() for name in (*serving.allowed_hosts, serving.host)}
        if not is_loopback(serving.host):
            self._names.add(socket.gethostname().lower())
        # Only origins that passed get this far, so it may allow them all.
        self._app = CORSMiddleware(
            app, allow_origin_regex=".*", allow_methods=["*"], allow_headers=["*"]
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (refusal := self._refusal(scope)):
            status, body = explain(refusal)
            await JSONResponse(body, status)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _refusal(self, scope: Scope) -> Refusal | None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", ""), headers.get("origin")
        if not self._knows_host(_hostname(f"//{host}")):
            return Refusal(403, "this Host is not allowed; add it to serving.allowed_hosts")
        if origin is not None and not self._knows_origin(origin.lower(), host.lower()):
            return Refusal(403, "this Origin is not allowed; add it to serving.allowed_origins")
        if not self._keys or scope["path"] in self._public or scope["method"] == "OPTIONS":
            return None
        if (index := self._key_index(headers)) is None:
            return Refusal(401, "the API key is missing or wrong")
        scope[KEY_INDEX] = index
        return None

    def _key_index(self, headers: Headers) -> int | None:
        bearer = headers.get("authorization", "").partition(" ")[2]
        for given in (bearer, headers.get("x-api-key", "")):
            for index, key in enumerate(self._keys):
                if secrets.compare_digest(given.encode("latin-1"), key):
                    return index
        return None

    def _knows_host(self, name: str) -> bool:
        if is_loopback(name) or any(fnmatchcase(name, each) for each in self._names):
            return True
        try:  # only a name can be pointed here by someone else
            return bool(ipaddress.ip_address(name)) and not is_loopback(self._serving.host)
        except ValueError:
            return False

    def _knows_origin(self, origin: str, host: str) -> bool:
        allowed = {each.lower().rstrip("/") for each in self._serving.allowed_origins}
        return (
            is_loopback(_hostname(origin))
            or origin.partition("://")[2] == host
            or bool({origin, "*"} & allowed)
        )


def _hostname(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""
