"""hf:// sources: the real hub for safetensors, and a local stand-in for GGUF repositories."""

import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import hf_hub_download

from tests.kit.editing import rewrite
from tests.kit.processes import run, settings

COMMIT = "c0ffee" * 6 + "c0de"


class FakeHubHandler(BaseHTTPRequestHandler):
    """Serves `server.files` as the repository a/b, and counts the bytes that it sends."""

    def do_GET(self):
        files = self.server.files
        path = unquote(urlsplit(self.path).path)
        if self.server.is_down:
            self.reply(503, b"")
        elif match := re.fullmatch(rf"/a/b/resolve/(?:{COMMIT}|main)/(.+)", path):
            self.reply_with_file(files[match[1]])
        elif re.match("/api/models/a/b/(tree|paths-info)", path):
            folder = path.partition(COMMIT)[2].strip("/")
            entries = [
                {"type": "file", "path": name, "size": len(data), "oid": "0"}
                for name, data in files.items()
                if name.rpartition("/")[0] == folder or "paths-info" in path
            ]
            self.reply(200, json.dumps(entries).encode())
        else:
            siblings = [{"rfilename": name} for name in files]
            info = {"id": "a/b", "sha": COMMIT, "siblings": siblings}
            status = 200 if path.startswith("/api/models/a/b") else 404
            self.reply(status, json.dumps(info).encode())

    do_HEAD = do_POST = do_GET

    def reply_with_file(self, data):
        if byte_range := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            first = int(byte_range[1])
            last = min(int(byte_range[2]), len(data) - 1)
            self.reply(206, data[first : last + 1], f"bytes {first}-{last}/{len(data)}")
        else:
            self.reply(200, data)

    def reply(self, status, body, content_range=None):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{hash(body) % 10**9}"')
        if content_range:
            self.send_header("Content-Range", content_range)
        self.end_headers()
        if self.command != "HEAD":
            self.server.bytes_sent += len(body)
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tiny, tmp_path):
    """Yields the fake hub's server. Its `run` runs a command on a recipe for its repository."""
    shards = tmp_path / "shards"
    shards.mkdir()
    rewrite(tiny, shards / "M-UD-Q4_K_XL.gguf", split_max_tensors=20)
    files = {f"UD-Q4_K_XL/{path.name}": path.read_bytes() for path in shards.iterdir()}
    files |= dict.fromkeys(("M-Q4_K_XL.gguf", "M.Q8_0.gguf", "mmproj-Q8_0.gguf"), tiny.read_bytes())
    recipe = tmp_path / "r.yaml"
    recipe.write_text("model: {source: hf://a/b}\nserving: {context: 64, parallel: 1}")
    with ThreadingHTTPServer(("127.0.0.1", 0), FakeHubHandler) as server:
        variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hf"),
            "HF_HUB_CACHE": str(tmp_path / "hf"),
            "LLMDEPLOY_CACHE": str(tmp_path / "cache"),
        }

        def run_on_recipe(command, *overrides, **options):
            return run(*command.split(), recipe, *settings(*overrides), **variables | options)

        server.files = files
        server.bytes_sent = 0
        server.is_down = False
        server.run = run_on_recipe
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def batch_choices(result):
    return json.loads(result.stdout)["response"]["body"]["choices"]


@pytest.mark.parametrize(
    ("weights", "file"),
    [
        pytest.param("q8_0", "M.Q8_0.gguf", marks=pytest.mark.quick),
        ("Q4_K_XL", "M-Q4_K_XL.gguf"),
        ("UD-Q4_K_XL", "UD-Q4_K_XL/M-UD-Q4_K_XL-00001-of-00002.gguf"),
    ],
)
def test_weights_picks_a_file_and_plan_reads_only_its_header(hub, tiny, weights, file):
    result = hub.run("plan --json", f"quantization.weights={weights}")
    source = json.loads(result.stdout)["source"]
    assert (source["file"], source["commit"], source["convert"]) == (file, COMMIT, False)
    assert hub.bytes_sent < tiny.stat().st_size / 4


def test_errors_list_the_choices_or_say_that_the_repository_is_missing(hub):
    result = hub.run("plan", "quantization.weights=Q5_K_M")
    assert (
        result.returncode == 2 and "M.Q8_0.gguf" in result.stderr and "mmproj" not in result.stderr
    )
    result = hub.run("plan", "model.source=hf://a/other")
    assert result.returncode == 2 and "no such repository" in result.stderr


def test_shards_download_once_and_then_run_offline(hub):
    request = b'{"prompt": "a", "max_tokens": 4, "temperature": 0}'
    overrides = "quantization.weights=UD-Q4_K_XL", "serving.mode=batch"
    first = hub.run("apply", *overrides, stdin=request)
    assert first.stderr.count("Downloading") == 2
    bytes_sent = hub.bytes_sent
    second = hub.run("apply", *overrides, stdin=request)
    assert batch_choices(first) == batch_choices(second) and hub.bytes_sent == bytes_sent


def test_a_first_shard_of_only_metadata_is_downloaded_too(hub, tiny, tmp_path):
    shards = tmp_path / "small-first"
    shards.mkdir()
    rewrite(tiny, shards / "M-Q6_K.gguf", small_first_shard=True, split_max_tensors=99)
    hub.files = {path.name: path.read_bytes() for path in shards.iterdir()}
    hub.files["eagle3-M-Q8_0.gguf"] = tiny.read_bytes()
    request = b'{"prompt": "a", "max_tokens": 4, "temperature": 0}'
    online = hub.run("apply", "serving.mode=batch", stdin=request)
    assert online.stderr.count("Downloading") == 2
    shutil.rmtree(tmp_path / "cache" / "hub")  # The docs allow deleting this.
    offline = hub.run("apply", "serving.mode=batch", stdin=request, HF_HUB_OFFLINE="1")
    assert batch_choices(online) == batch_choices(offline)


def test_offline_a_cache_that_another_program_filled_is_used(hub, tiny, tmp_path):
    # The hub's own client writes the cache, as for `hf download`.
    endpoint = f"http://127.0.0.1:{hub.server_port}"
    hf_hub_download("a/b", "M.Q8_0.gguf", cache_dir=tmp_path / "hf", endpoint=endpoint)
    # Since then, something else has fetched another file at a later commit.
    repository = tmp_path / "hf" / "models--a--b"
    later = "1" * 40
    (repository / "snapshots" / later).mkdir()
    shutil.copy(tiny, repository / "snapshots" / later / "M-Q5_K_M.gguf")
    (repository / "refs" / "main").write_text(later)
    hub.is_down = True

    def planned_source(*overrides):
        source = json.loads(hub.run("plan --json", *overrides).stdout)["source"]
        return source["file"], source["commit"], source["convert"]

    assert planned_source() == ("M-Q5_K_M.gguf", later, False)
    assert planned_source("quantization.weights=Q8_0") == ("M.Q8_0.gguf", COMMIT, False)
    assert planned_source(f"model.revision={COMMIT}") == ("M.Q8_0.gguf", COMMIT, False)
    result = hub.run("plan", "model.revision=v2")
    assert result.returncode == 1 and "cannot download from hf://a/b" in result.stderr


def test_planning_safetensors_downloads_no_weights(tmp_path):
    plan = json.loads(run("plan", "smollm2-135m", "--json", HF_HUB_CACHE=str(tmp_path)).stdout)
    assert plan["tensors"]["blk.29.ffn_up.weight"]["bytes"] == {"host": 1536 * 576 * 34 // 32}
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) < 1 << 20
