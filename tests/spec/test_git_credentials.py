"""A token in a profile's address opens the repository, and goes nowhere else."""

import base64
import codecs
import json
import re
import shlex
import subprocess
import threading
from contextlib import suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

import llmdeploy
from llmdeploy.plans.saved import plan_as_json
from llmdeploy.spec.loading import load_profile
from tests.kit.processes import run

TOKEN = "s3cret-0123456789-abcdefghijklmnopqrstuvwxyz"


@pytest.fixture
def remote(tmp_path, monkeypatch):
    """Yields the server of a git repository that needs a password.

    At each request, it adds the command lines of this test's processes to its `command_lines`.
    """
    work = tmp_path / "work"
    work.mkdir()
    (work / "box.toml").write_text('extends = "h100"\n[gpus.0]\nmemory = "33 GiB"\n')
    (work / "chain.toml").write_text(f'extends = "git+file://{work}#box.toml"\n')
    git = "git -c user.name=test -c user.email=test@example.com"
    script = f"git init -qb main && git add . && {git} commit -qm a && git update-server-info"
    subprocess.run(script, shell=True, cwd=work, check=True)
    home = tmp_path / "home"
    home.mkdir()
    (home / "gitconfig").write_text(f"[credential]\nhelper = store --file {home}/stored\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(home / "gitconfig"))
    monkeypatch.setenv("LLMDEPLOY_CACHE", str(home / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            for child in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    server.command_lines += " ".join(child.cmdline())
            login = base64.b64decode(self.headers.get("Authorization", "")[6:]).decode()
            if login in (f"me:{TOKEN}", f"{TOKEN}:", f"me:a/b@{TOKEN}"):
                return super().do_GET()
            self.send_response(401)
            self.send_header("WWW-Authenticate", 'Basic realm="lab"')
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=work)) as server:
        server.command_lines = ""
        server.home = home
        server.host = f"127.0.0.1:{server.server_port}"
        server.address = lambda login: f"git+http://{login}@{server.host}/.git@main#box.toml"
        threading.Thread(target=partial(server.serve_forever, 0.01), daemon=True).start()
        yield server
        server.shutdown()


def test_the_token_reaches_only_the_repository(remote, tiny_recipe):
    setting = "--set", f"profile={remote.address(f'me:{TOKEN}')}"
    saved = remote.home / "plan.json"
    results = [
        run("plan", tiny_recipe, *setting, "--json", "--out", saved),
        run("export", "systemd", tiny_recipe, *setting),
        run("export", "kubernetes", tiny_recipe, *setting),
    ]
    assert [result.returncode for result in results] == [0, 0, 0]
    assert "fetch" in remote.command_lines and "llmdeploy plan" in remote.command_lines
    files = [f"{path}{path.read_bytes()}" for path in remote.home.rglob("*") if path.is_file()]
    outputs = [result.stdout + result.stderr for result in results]
    assert TOKEN not in "".join([remote.command_lines, *files, *outputs])

    # The unit plans the same without the repository.
    words = shlex.split(re.search("^ExecStart=(.*)", results[1].stdout, re.MULTILINE)[1])
    settings = [codecs.decode(word, "unicode_escape") for word in words[6::2]]
    unit_plan = json.loads(plan_as_json(llmdeploy.plan(words[4], settings)))
    assert unit_plan["profile"] == json.loads(saved.read_text())["profile"]
    assert unit_plan["profile"]["gpus"]["0"]["memory"] == "33792 MiB assumed"
    assert not unit_plan["profile_commits"]


@pytest.mark.parametrize("login", [TOKEN, f"me:a%2Fb@{TOKEN}", "me"])
def test_each_form_of_login_works(remote, login):
    stored = f"http://me:{TOKEN}@{remote.host}\n" if login == "me" else ""
    (remote.home / "stored").write_text(stored)
    profile, _, commits = load_profile(remote.address(login))
    assert profile.gpu.memory.value == 33 << 30
    assert list(commits) == [f"git+http://{remote.host}/.git@main#box.toml"]
    assert (remote.home / "stored").read_text().count(TOKEN) == stored.count(TOKEN)
    assert TOKEN not in remote.command_lines


def test_no_error_message_repeats_the_token(remote, tiny, tmp_path):
    good = remote.address(f"me:{TOKEN}")
    broken = tmp_path / "broken.toml"
    broken.write_text(f"extends = {remote.address(TOKEN)}\n")
    mistakes = [
        f"profile={remote.address(f'you:{TOKEN}')}",
        f"profile={remote.address(f'{TOKEN}x')}",
        f"profile={remote.address(f'me:a/{TOKEN}')}",
        f"profile={good.replace('@main', '@other')}",
        f"profile={good.replace('@main', '@')}",
        f"profile={good.removeprefix('git+')}",
        f"profile={good.removeprefix('git+').partition('#')[0]}",
        f"profile={broken}",
        f"profile.description=['{remote.address(TOKEN)}']",
        f"model.source={good}",
        good,
    ]
    for setting in mistakes:
        with pytest.raises(llmdeploy.InputError) as raised:
            llmdeploy.plan({"model": {"source": tiny}}, [setting])
        assert TOKEN[:6] not in str(raised.value), setting


@pytest.mark.quick
def test_a_profile_in_git_cannot_lead_to_another_repository(remote):
    with pytest.raises(llmdeploy.InputError, match="its own repository"):
        load_profile(remote.address(TOKEN).replace("box.toml", "chain.toml"))
