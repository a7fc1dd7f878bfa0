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
from tests.kit.processes import run

COMMIT = "c0ffee" * 6 + "c0de"


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        files, path = self.server.files, unquote(urlsplit(self.path).path)
        if self.server.is_down:
            return self.reply(503, b"")
        sizes = [{"type": "file", "path": n, "size": len(d), "oid": "0"} for n, d in files.items()]
        if match := re.fullmatch(rf"/a/b/resolve/(?:{COMMIT}|main)/(.+)", path):
            data = files[match[1]]
            if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                first, last = int(span[1]), min(int(span[2]), len(data) - 1)
                return self.reply(206, data[first : last + 1], f"bytes {first}-{last}/{len(data)}")
            return self.reply(200, data)
        if re.match("/api/models/a/b/(tree|paths-info)", path):
            folder = path.partition(COMMIT)[2].strip("/")
            return self.reply(
                200,
                json.dumps(
                    [
                        s
                        for s in sizes
                        if s["path"].rpartition("/")[0] == folder or "paths-info" in path
                    ]
                ).encode(),
            )
        info = {"id": "a/b", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
        self.reply(200 if path.startswith("/api/models/a/b") else 404, json.dumps(info).encode())

    do_HEAD = do_POST = do_GET

    def reply(self, status, body, span=""):
        self.send_response(status)
        headers = {
            "Content-Length": len(body),
            "X-Repo-Commit": COMMIT,
            "ETag": f'"{hash(body) % 10**9}"',
        }
        for name, value in (headers | ({"Content-Range": span} if span else {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.server.sent += len(body)
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tiny, tmp_path):
    """Yields the server, whose `ask` runs a command on its repository."""
    (shards := tmp_path / "shards").mkdir()
    rewrite(tiny, shards / "M-UD-Q4_K_XL.gguf", split_max_tensors=20)
    files = {f"UD-Q4_K_XL/{path.name}": path.read_bytes() for path in shards.iterdir()}
    files |= dict.fromkeys(("M-Q4_K_XL.gguf", "M.Q8_0.gguf", "mmproj-Q8_0.gguf"), tiny.read_bytes())
    (recipe := tmp_path / "r.yaml").write_text(
        "model: {source: hf://a/b}\nserving: {context: 64, parallel: 1}"
    )
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hf"),
        }
        env |= {"HF_HUB_CACHE": str(tmp_path / "hf"), "LLMDEPLOY_CACHE": str(tmp_path / "cache")}

        def ask(command, *settings, **options):
            words = [word for setting in settings for word in ("--set", setting)]
            return run(*command.split(), recipe, *words, **env | options)

        server.files, server.sent, server.ask = files, 0, ask
        server.is_down = False
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("weights", "file"),
    [
        ("q8_0", "M.Q8_0.gguf"),
        ("Q4_K_XL", "M-Q4_K_XL.gguf"),
        ("UD-Q4_K_XL", "UD-Q4_K_XL/M-UD-Q4_K_XL-00001-of-00002.gguf"),
    ],
)
def test_weights_picks_a_file_and_plan_reads_only_its_header(hub, tiny, weights, file):
    done = hub.ask("plan --json", f"quantization.weights={weights}")
    source = json.loads(done.stdout)["source"]
    assert (source["file"], source["commit"], source["convert"]) == (file, COMMIT, False)
    assert hub.sent < tiny.stat().st_size / 4


def test_no_match_lists_the_choices_and_no_repository_says_so(hub):
    done = hub.ask("plan", "quantization.weights=Q5_K_M")
    assert done.returncode == 2 and "M.Q8_0.gguf" in done.stderr and "mmproj" not in done.stderr
    done = hub.ask("plan", "model.source=hf://a/other")
    assert done.returncode == 2 and "no such repository" in done.stderr


def test_shards_download_once_and_then_run_offline(hub):
    request = b'{"prompt": "a", "max_tokens": 4, "temperature": 0}'
    settings = "quantization.weights=UD-Q4_K_XL", "serving.mode=batch"
    first, sent = hub.ask("apply", *settings, stdin=request), hub.sent
    assert first.stderr.count("Downloading") == 2
    second = hub.ask("apply", *settings, stdin=request)
    answers = [json.loads(done.stdout)["response"]["body"]["choices"] for done in (first, second)]
    assert answers[0] == answers[1] and hub.sent == sent


def test_a_first_shard_of_only_metadata_is_downloaded_too(hub, tiny, tmp_path):
    (shards := tmp_path / "small-first").mkdir()
    rewrite(tiny, shards / "M-Q6_K.gguf", small_first_shard=True, split_max_tensors=99)
    hub.files = {path.name: path.read_bytes() for path in shards.iterdir()}
    hub.files["eagle3-M-Q8_0.gguf"] = tiny.read_bytes()
    request = b'{"prompt": "a", "max_tokens": 4, "temperature": 0}'
    online = hub.ask("apply", "serving.mode=batch", stdin=request)
    assert online.stderr.count("Downloading") == 2
    shutil.rmtree(tmp_path / "cache" / "hub")  # the docs allow that
    offline = hub.ask("apply", "serving.mode=batch", stdin=request, HF_HUB_OFFLINE="1")
    answers = [json.loads(d.stdout)["response"]["body"]["choices"] for d in (online, offline)]
    assert answers[0] == answers[1]


def test_offline_a_cache_that_another_program_filled_is_used(hub, tiny, tmp_path):
    # The hub's own client writes the cache, as for `hf download`.
    endpoint = f"http://127.0.0.1:{hub.server_port}"
    hf_hub_download("a/b", "M.Q8_0.gguf", cache_dir=tmp_path / "hf", endpoint=endpoint)
    # Since then, something else has fetched another file at a later commit.
    repository, later = tmp_path / "hf" / "models--a--b", "1" * 40
    (repository / "snapshots" / later).mkdir()
    shutil.copy(tiny, repository / "snapshots" / later / "M-Q5_K_M.gguf")
    (repository / "refs" / "main").write_text(later)
    hub.is_down = True

    def source(*settings):
        found = json.loads(hub.ask("plan --json", *settings).stdout)["source"]
        return found["file"], found["commit"], found["convert"]

    assert source() == ("M-Q5_K_M.gguf", later, False)
    assert source("quantization.weights=Q8_0") == ("M.Q8_0.gguf", COMMIT, False)
    assert source(f"model.revision={COMMIT}") == ("M.Q8_0.gguf", COMMIT, False)
    done = hub.ask("plan", "model.revision=v2")
    assert done.returncode == 1 and "cannot download from hf://a/b" in done.stderr


def test_planning_safetensors_downloads_no_weights(tmp_path):
    plan = json.loads(run("plan", "smollm2-135m", "--json", HF_HUB_CACHE=str(tmp_path)).stdout)
    assert plan["tensors"]["blk.29.ffn_up.weight"]["bytes"] == {"host": 1536 * 576 * 34 // 32}
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) < 1 << 20
