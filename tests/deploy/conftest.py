import shutil
import socket

import pytest

from llmdeploy.deploy import records


@pytest.fixture
def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture
def recipe(tiny, free_port, tmp_path, monkeypatch):
    """A recipe named "my/model 1" with its own copy of the model, m.gguf, and its own state."""
    monkeypatch.setenv("LLMDEPLOY_STATE", str(tmp_path / "state"))
    shutil.copy(tiny, tmp_path / "m.gguf")
    serving = f"{{context: 2000, parallel: 1, port: {free_port}}}"
    path = tmp_path / "r.yaml"
    path.write_text(f"name: my/model 1\nmodel: {{source: m.gguf}}\nserving: {serving}")
    yield path
    for record in records.all_records():
        if process := record.process():
            process.kill()
