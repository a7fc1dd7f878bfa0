"""Batch mode: the order of results, bad lines, and resuming after an interruption."""

import json
import signal
import subprocess

import pytest

import llmdeploy
from llmdeploy.serve.batch import run_batch
from llmdeploy.serve.batch_input import InputLine, read_input_lines
from llmdeploy.serve.batch_output import open_results
from tests.kit.processes import COMMAND, environment, run, until


def request_line(name, url, **body):
    return json.dumps(
        {"custom_id": name, "method": "POST", "url": url, "body": body | {"ignore_eos": True}}
    )


def test_batch_keeps_the_order_and_reports_bad_lines(tiny_recipe):
    lines = [
        request_line("long", "/v1/completions", prompt="a", max_tokens=40),
        "{broken",
        "",
        request_line(
            "chat",
            "/v1/chat/completions",
            messages=[{"role": "user", "content": "é"}],
            max_tokens=2,
        ),
        request_line("huge", "/v1/completions", prompt=[1] * 600),
        request_line("chat", "/v1/completions", prompt="a", max_tokens=1),
    ]
    done = run(
        "apply",
        tiny_recipe,
        "--set",
        "serving.mode=batch",
        stdin="\r\n".join(lines).encode("utf-8-sig"),
    )
    long, broken, chat, huge, repeat = map(json.loads, done.stdout.splitlines())
    assert done.returncode == 1 and "3 of 5 requests failed" in done.stderr
    assert [r["response"]["body"]["usage"]["completion_tokens"] for r in (long, chat)] == [40, 2]
    assert broken["error"]["message"].startswith("line 2: not JSON")
    assert (huge["custom_id"], huge["error"]["code"]) == ("huge", "context_length_exceeded")
    assert repeat["error"] == {
        "code": "duplicate_custom_id",
        "message": "line 6: its custom_id is already that of line 4",
    }


def test_a_killed_batch_resumes_without_losing_or_repeating(tiny_recipe, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    names = list(map(str, range(100)))
    source.write_text(
        "\n".join(request_line(n, "/v1/completions", prompt=n, max_tokens=40) for n in names),
        "utf-16",
    )
    command = (
        "apply",
        tiny_recipe,
        "--set",
        "serving.mode=batch",
        "--input",
        source,
        "--output",
        target,
    )
    with subprocess.Popen([*COMMAND, *command], env=environment()) as process:
        until(lambda: target.exists() and target.read_bytes().count(b"\n") > 3)
        process.kill()
    kept = target.read_bytes()[:-40]  # with half a line at its end
    target.write_bytes(kept)
    done = run(*command)
    assert done.returncode == 0 and "Resuming" in done.stderr and "100 of 100" in done.stderr
    results = target.read_bytes()
    assert [json.loads(line)["custom_id"] for line in results.splitlines()] == names
    assert results.startswith(kept[: kept.rindex(b"\n")])

    source.write_text(request_line("0", "/v1/completions", prompt="other"))
    assert run(*command).returncode == 2 and target.read_bytes() == results


@pytest.mark.quick
def test_a_rerun_retries_what_failed_and_refuses_another_setup(tiny_recipe, model_file, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    lines = [request_line(name, "/v1/completions", prompt=name, max_tokens=2) for name in "abcdc"]
    lines[0] = request_line("a", "/v1/completions", prompt=[1] * 100, max_tokens=2)
    lines[1] = lines[1][:-1]

    def apply(*settings):
        source.write_text("\n".join(lines))
        common = ["serving.mode=batch", "serving.context=64", "serving.parallel=1"]
        run_batch(llmdeploy.plan(tiny_recipe, [*common, *settings]), source, target)

    with pytest.raises(llmdeploy.LlmdeployError, match="3 of 5 requests failed"):
        apply()
    before = target.read_bytes()
    for setting in (
        "serving.sampling.temperature=0.1",
        f"model.source={model_file('tiny-qwen3')}",
        "model.weights=random",
        "quantization.weights=Q8_0",
        "quantization.kv_cache=q4_0",
    ):
        with pytest.raises(llmdeploy.InputError, match="another model, quantization or sampling"):
            apply(setting)
    kept = lines[3]
    lines[3] = ""
    with pytest.raises(llmdeploy.InputError, match="answers line 4"):
        apply()
    assert target.read_bytes() == before

    lines[1] += "}"
    lines[3] = kept
    target.chmod(0o600)
    with pytest.raises(llmdeploy.LlmdeployError, match="1 of 5 requests failed"):
        apply("serving.context=128", "name=renamed")
    after = target.read_bytes().splitlines()
    results = [json.loads(line) for line in after]
    assert [result["custom_id"] for result in results] == list("abcdc")
    assert [bool(result["response"]) for result in results] == [True] * 4 + [False]
    assert after[2:4] == before.splitlines()[2:4] and target.stat().st_mode & 0o777 == 0o600

    del lines[4]
    apply()
    assert target.read_bytes().splitlines() == after[:4]


@pytest.mark.quick
def test_a_retry_that_is_cut_off_at_any_byte_resumes_to_the_same_file(tiny_recipe, tmp_path):
    plan = llmdeploy.plan(tiny_recipe)
    target = tmp_path / "out.jsonl"
    lines = [InputLine(number, str(number)) for number in range(1, 5)]

    def answer(failing=()):
        with open_results(target, plan) as results:
            for line in results.skip_answered(iter(lines)):
                error = {} if line.number in failing else None
                results.write(line, {"custom_id": line.text, "error": error})
            return target.read_bytes()  # as a kill would leave it

    answer()
    whole = target.read_bytes()
    target.unlink()
    first = answer(failing=(1, 3))
    uncompacted = answer()
    for end in range(len(first), len(uncompacted) + 1, 7):
        target.write_bytes(uncompacted[:end])
        answer()
        assert target.read_bytes() == whole


def test_an_open_pipe_gets_each_result_before_its_next_line(tiny_recipe):
    command = [*COMMAND, "apply", tiny_recipe, "--set", "serving.mode=batch"]
    command += ["--input", "/dev/stdin", "--output", "/dev/stdout"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=environment(), text=True, **pipes) as process:
        for name in "ab":
            request = {"custom_id": name, "prompt": name, "max_tokens": 2}
            print(json.dumps(request), file=process.stdin, flush=True)
            result = json.loads(process.stdout.readline())
            assert (result["custom_id"], result["error"]) == (name, None)
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM


@pytest.mark.quick
def test_a_line_that_is_too_long_fails_alone(tmp_path):
    source = tmp_path / "in.jsonl"
    source.write_text("x" * (40 << 20) + "\n\n\ufeff{}\n")
    lines, total = read_input_lines(source)
    long, last = lines
    with pytest.raises(llmdeploy.InputError, match="longer than 16 MiB"):
        long.parse()
    with pytest.raises(llmdeploy.InputError, match="one request a line"):
        InputLine(1, "[").parse()
    assert (total, last.number, last.parse()) == (2, 3, {})
