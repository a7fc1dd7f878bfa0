"""What a server needs in order to start: its API keys, its socket, and a way to report readiness.

The deployment commands use these too, so this module must be quick to import.
"""

import os
import signal
import socket
from contextlib import suppress
from pathlib import Path

from llmdeploy.errors import InputError, LlmdeployError
from llmdeploy.spec.recipe import ServingInterface
from llmdeploy.storage import atomic_write

# This environment variable names a file, to which a server writes its URL once it is ready.
READY_FILE_VARIABLE = "LLMDEPLOY_READY_FILE"
# This signal makes a server exit once the requests in flight have finished.
DRAIN_SIGNAL = signal.SIGUSR1


def read_api_keys(serving: ServingInterface) -> list[str]:
    """Reads the keys from the environment variables that the recipe names."""
    keys = [os.environ.get(name, "").strip() for name in serving.api_key_variables]
    if not all(keys):
        # The message does not repeat the variable's name, in case that is the key itself.
        entry = f" (entry {keys.index('') + 1})" if len(keys) > 1 else ""
        raise InputError(f"the variable that serving.api_key_env names{entry} is not set")
    return keys


def bind_socket(serving: ServingInterface) -> socket.socket:
    """Returns a socket that holds the recipe's address, but does not listen yet."""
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
    """Tells whoever started this process, through the ready file or systemd, that it is up."""
    if ready_file := os.environ.get(READY_FILE_VARIABLE):
        with atomic_write(Path(ready_file)) as new_file:
            new_file.write_text(url)
    notify_systemd("READY=1")


def notify_systemd(message: str) -> None:
    """Works like `sd_notify`. It does nothing unless systemd has started this process."""
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    if address.startswith("@"):  # This stands for Linux's abstract namespace.
        address = "\0" + address[1:]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender, suppress(OSError):
        sender.sendto(message.encode(), socket.MSG_DONTWAIT, address)
