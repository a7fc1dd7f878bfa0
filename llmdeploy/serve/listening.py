"""The server's socket and key, and telling a supervisor that it is ready. Imports no JAX."""

from __future__ import annotations

import os
import signal
import socket
from contextlib import suppress
from pathlib import Path

from llmdeploy.errors import InputError, LlmdeployError
from llmdeploy.spec.recipe import Interface
from llmdeploy.storage import replacing

READY_FILE = "LLMDEPLOY_READY_FILE"
DRAIN = signal.SIGUSR1  # stop once the requests in flight have finished


def api_keys(serving: Interface) -> list[str]:
    keys = [os.environ.get(name, "").strip() for name in serving.key_variables]
    if not all(keys):  # the name is not repeated, in case it is the key itself
        which = f" (entry {keys.index('') + 1})" if len(keys) > 1 else ""
        raise InputError(f"the variable that serving.api_key_env names{which} is not set")
    return keys


def bind(serving: Interface) -> socket.socket:
    family = socket.AF_INET6 if ":" in serving.host else socket.AF_INET
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((serving.host, serving.port))
    except OSError as error:
        listener.close()
        raise LlmdeployError(
            f"cannot listen on {serving.host}:{serving.port}: {error.strerror}; "
            "choose another with --set serving.port=..."
        ) from None
    return listener


def announce_ready(url: str) -> None:
    if path := os.environ.get(READY_FILE):
        with replacing(Path(path)) as partial:
            partial.write_text(url)
    tell_systemd("READY=1")


def tell_systemd(message: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender, suppress(OSError):
            sender.sendto(
                message.encode(),
                socket.MSG_DONTWAIT,
                "\0" + address[1:] if address[0] == "@" else address,
            )
