"""Starts llmdeploy or llama-server on a free port, for as long as a `with` block lasts."""

import json
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

from llmdeploy.spec.machine import usable_threads
from tests.kit.processes import raw, server, until


@contextmanager
def llama_server(program, model, *extra_flags):
    with socket.create_server(("127.0.0.1", 0)) as free_socket:
        port = free_socket.getsockname()[1]
    flags = ["-m", model, "--port", port, "-t", usable_threads()]
    peer = SimpleNamespace(url=f"http://127.0.0.1:{port}")

    def is_healthy():
        try:
            status, _ = raw(peer, "GET", "/health")
        except OSError:
            return False
        return status == 200

    command = [program, *map(str, [*flags, *extra_flags])]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            until(is_healthy)
            yield peer
        finally:
            process.kill()  # on SIGTERM it would wait for its open connections


@contextmanager
def llmdeploy_server(model, **serving):
    recipe = {"model": {"source": str(model)}, "profile": "cpu", "serving": serving}
    with tempfile.TemporaryDirectory() as folder:
        recipe_path = Path(folder, "recipe.yaml")
        recipe_path.write_text(json.dumps(recipe))
        with server(recipe_path) as process:
            yield process
