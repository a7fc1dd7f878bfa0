"""hf:// sources: the real hub for safetensors, and a local stand-in for GGUF repositories."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from tests.kit.editing import rewrite
from tests.kit.processes import run

COMMIT = "c0ffee" * 6 + "c0de"


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        files, path = self.server.files, unquote(urlsplit(self.path).path)
        sizes = [{"type": "file", "path": n, "size": len(d), "oid": "0"} for n, d in files.items()]
        if match := re.fullmatch(rf"/a/b/resolve/{COMMIT}/(.+)", path):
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
            return run(*command.split(), recipe, *words, **env, **options)

        server.files, server.sent, server.ask = files, 0, ask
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


def test_planning_safetensors_downloads_no_weights(tmp_path):
    plan = json.loads(run("plan", "smollm2-135m", "--json", HF_HUB_CACHE=str(tmp_path)).stdout)
    assert plan["tensors"]["blk.29.ffn_up.weight"]["bytes"] == {"host": 1536 * 576 * 34 // 32}
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) < 1 << 20
