"""What one client can learn of another, and where an API key can end up."""

import random
import string

import pytest

import llmdeploy
from tests.kit.processes import environment, raw, run, server, settings

SECRET = "hf_" + "".join(random.Random(0).choices(string.ascii_letters, k=34))
LONG_TEXT = "Here is a long preamble that fills a page. " * 3


@pytest.fixture(scope="module")
def shared_server(tiny_recipe):
    """A server that two teams share, each with its own API key."""
    keys = settings("serving.api_key_env=[TEAM_A, TEAM_B]")
    with server(tiny_recipe, *keys, env=environment(TEAM_A="aaa", TEAM_B="bbb")) as process:
        yield process


def cached_tokens(process, prompt, key="aaa", **fields):
    body = {"prompt": prompt, "max_tokens": 1} | fields
    _, answer = raw(process, "POST", "/v1/completions", body, Authorization=f"Bearer {key}")
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("preamble", ["", LONG_TEXT])
def test_a_right_guess_is_cached_no_more_than_a_wrong_one(shared_server, preamble):
    cached_tokens(shared_server, f"{preamble}My locker code is 7319")
    counts = {
        cached_tokens(shared_server, f"{preamble}My locker code is {digit}") for digit in range(10)
    }
    assert len(counts) == 1 and counts.pop() % 64 == 0


def test_each_key_salt_and_user_has_a_cache_of_its_own(shared_server):
    fields = [{name: who} for name in ("cache_salt", "user", "safety_identifier") for who in "xy"]
    scopes = [{}, {"key": "bbb"}, {"key": "bbb", "user": "x"}, *fields]
    for scope in scopes:
        assert cached_tokens(shared_server, "Scopes. " + LONG_TEXT, **scope) == 0
        assert cached_tokens(shared_server, "Scopes. " + LONG_TEXT, **scope) > 64
    assert raw(shared_server, "GET", "/props", Authorization="Bearer ccc")[0] == 401


def test_anthropics_user_id_divides_the_cache(shared_server):
    def cache_read_tokens(user):
        body = {"messages": [{"role": "user", "content": LONG_TEXT}], "metadata": {"user_id": user}}
        answer = raw(
            shared_server, "POST", "/v1/messages", body | {"max_tokens": 1}, **{"x-api-key": "aaa"}
        )
        return answer[1]["usage"]["cache_read_input_tokens"]

    assert [cache_read_tokens(user) > 0 for user in "xyx"] == [False, False, True]


@pytest.mark.parametrize(
    "key",
    [
        SECRET,
        "hf_secret",
        "sk-proj-abc123",
        "gsk_4eC39HqLyjWDarjtT1zdp7dc",
        "d41d8cd98f00b204e9800998ecf8427e",
        "D41D8CD98F00B204E9800998ECF8427E",
        "Zx8_kQ2mVb7Rw",
        "hunter2",
    ],
)
@pytest.mark.parametrize("form", ["{}", "[TEAM_A, {}]", "{{name: {}}}", "[[{}]]"])
def test_a_key_in_place_of_a_name_is_refused_and_not_repeated(tiny_recipe, key, form):
    with pytest.raises(llmdeploy.InputError, match="never the key itself") as refusal:
        llmdeploy.plan(tiny_recipe, [f"serving.api_key_env={form.format(key)}"])
    assert key not in str(refusal.value)


def test_key_variable_names_are_accepted_in_any_usual_style(tiny_recipe, monkeypatch):
    monkeypatch.setenv("x9Qz", "set, so it is a name")
    names = ("KEY", "HF_TOKEN", "K8S_API_KEY_2", "my_key", "team_a", "apiKey", "x9Qz")
    plan = llmdeploy.plan(tiny_recipe, [f"serving.api_key_env=[{', '.join(names)}]"])
    assert plan.serving.api_key_variables == names


def test_no_command_writes_a_key_that_was_given_as_a_name(tiny_recipe, tmp_path):
    for command in (["plan", "--out", "plan.json"], ["export", "systemd"]):
        done = run(*command, tiny_recipe, "--set", f"serving.api_key_env={SECRET}", cwd=tmp_path)
        assert done.returncode == 2 and "never the key itself" in done.stderr
        assert SECRET not in done.stdout + done.stderr and not any(tmp_path.iterdir())
