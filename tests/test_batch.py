import json
import subprocess

from tests.kit.processes import COMMAND, environment, run, until


def line(name, url, **body):
    return json.dumps(
        {"custom_id": name, "method": "POST", "url": url, "body": body | {"ignore_eos": True}}
    )


def test_batch_keeps_the_order_and_reports_bad_lines(tiny_recipe):
    lines = [
        line("long", "/v1/completions", prompt="a", max_tokens=40),
        "{broken",
        "",
        line(
            "chat",
            "/v1/chat/completions",
            messages=[{"role": "user", "content": "é"}],
            max_tokens=2,
        ),
        line("huge", "/v1/completions", prompt=[1] * 600),
    ]
    done = run(
        "apply",
        tiny_recipe,
        "--set",
        "serving.mode=batch",
        stdin="\r\n".join(lines).encode("utf-8-sig"),
    )
    long, broken, chat, huge = map(json.loads, done.stdout.splitlines())
    assert done.returncode == 1 and "2 of 4 requests failed" in done.stderr
    assert [r["response"]["body"]["usage"]["completion_tokens"] for r in (long, chat)] == [40, 2]
    assert broken["error"]["message"].startswith("line 2: not JSON")
    assert (huge["custom_id"], huge["error"]["code"]) == ("huge", "context_length_exceeded")


def test_a_killed_batch_resumes_without_losing_or_repeating(tiny_recipe, tmp_path):
    source, target, names = (
        tmp_path / "in.jsonl",
        tmp_path / "out.jsonl",
        list(map(str, range(100))),
    )
    source.write_text(
        "\n".join(line(n, "/v1/completions", prompt=n, max_tokens=40) for n in names), "utf-16"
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
    assert [json.loads(each)["custom_id"] for each in results.splitlines()] == names
    assert results.startswith(kept[: kept.rindex(b"\n")])

    source.write_text(line("0", "/v1/completions", prompt="other"))
    assert run(*command).returncode == 2 and target.read_bytes() == results
