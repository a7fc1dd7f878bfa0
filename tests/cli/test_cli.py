import json
import os
import pty
import signal
import socket
import subprocess
import sys

import pytest

from tests.kit.processes import COMMAND, environment, run, settings

GREEDY = (
    "--set",
    "serving.sampling.temperature=0",
    "--set",
    "serving.context=2k",
    "--set",
    "serving.parallel=1",
)


@pytest.fixture
def big_recipe(model_file, tmp_path):
    (path := tmp_path / "big.yaml").write_text(f"model: {{source: {model_file('llama-3-8b')}}}\n")
    return path


@pytest.fixture
def rtx_4090(tmp_path):
    """The environment of a machine whose nvidia-smi reports that card."""
    program = tmp_path / "bin" / "nvidia-smi"
    program.parent.mkdir()
    program.write_text("#!/bin/sh\necho 'NVIDIA GeForce RTX 4090, 8.9, 24564'\n")
    program.chmod(0o755)
    return {
        "PATH": f"{program.parent}{os.pathsep}{os.environ['PATH']}",
        "CUDA_VISIBLE_DEVICES": "0",
    }


def test_plan_shows_a_machine_that_we_lack_and_never_imports_jax(big_recipe):
    done = run("plan", big_recipe, "--set", "profile=h100", PYTHONPROFILEIMPORTTIME="1")
    assert done.returncode == 0
    assert " numpy\n" in done.stderr and " jax\n" not in done.stderr and "jaxlib" not in done.stderr
    assert max(map(len, done.stdout.splitlines())) <= 100
    for expected in ("gpu:0  █", "0-31    attention     gpu:0", "pallas", "sm_90", "tokens/s"):
        assert expected in done.stdout


def test_plan_json_is_printed_also_when_it_does_not_fit(big_recipe):
    done = run(
        "plan",
        big_recipe,
        "--json",
        "--set",
        "profile=rtx-3070",
        "--set",
        "serving.context=64k",
        "--set",
        "placement=[{match: '*', to: gpu}]",
    )
    plan = json.loads(done.stdout)
    assert (done.returncode, plan["fits"]) == (3, False) and "too little" in done.stderr
    gpu = plan["memory"]["gpu:0"]
    assert set(gpu) == {"capacity", "weights", "cache", "scratch", "reserve"}
    assert gpu["cache"] == 32 * 2 * 8 * 128 * 2 * 65536 * 4
    assert gpu["weights"] == sum(tensor["bytes"]["gpu:0"] for tensor in plan["tensors"].values())
    assert plan["tensors"]["blk.3.ffn_up.weight"]["type"] == "Q4_K"
    assert plan["predicted"]["prefill_tps"] > plan["predicted"]["decode_tps"] > 0


@pytest.mark.parametrize(
    ("profile", "family"),
    [("v100", "gemm"), ("mi300x", "gemm"), ("rtx-3070", "pallas"), ("cpu", "cpu")],
)
def test_the_profile_decides_the_kernels_and_an_unstated_context_fits(big_recipe, profile, family):
    import llmdeploy

    plan = llmdeploy.plan(big_recipe, [f"profile={profile}", "profile.host.memory=64 GiB"])
    assert plan.fits and plan.kernels.family == family
    assert plan.capacity.context == (4096 if profile == "rtx-3070" else 8192)
    assert type(plan).model_validate_json(plan.model_dump_json()) == plan


def test_bad_input_exits_with_2(tiny_recipe):
    for args in (
        ["plan", "nothing.yaml"],
        ["apply", tiny_recipe, "--set", "kernels=pallas"],
        ["bench", tiny_recipe, "--prompt", "9k"],
    ):
        done = run(*args)
        assert (done.returncode, done.stdout) == (2, "") and done.stderr.startswith("error: ")


@pytest.mark.parametrize(
    ("setting", "reason"),
    [("profile=h100", "it has no GPU, not H100"), ("profile.host.cores=256", "usable cores")],
)
def test_apply_stops_on_another_machine(tiny_recipe, setting, reason):
    done = run("apply", tiny_recipe, "--set", setting, "--set", "serving.port=0")
    assert done.returncode == 3 and reason in done.stderr


def test_a_gpu_without_its_extra_runs_on_the_cpu_and_says_so(tiny_recipe, rtx_4090):
    from llmdeploy.spec.machine import has_plugin

    if has_plugin("cuda"):
        pytest.skip("a CUDA plugin is installed")
    done = run("apply", tiny_recipe, "--set", "serving.mode=batch", **rtx_4090)
    assert done.returncode == 0 and "on cpu (" in done.stderr
    assert "RTX 4090" in done.stderr and "'.[cuda13]'" in done.stderr


def test_a_plugin_that_fails_to_start_is_never_a_cpu_run(tiny_recipe, rtx_4090, tmp_path):
    (info := tmp_path / "site" / "jax_cuda13_pjrt-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: jax-cuda13-pjrt\nVersion: 1\n")
    done = run(
        "apply", tiny_recipe, "--set", "serving.port=0", PYTHONPATH=str(info.parent), **rtx_4090
    )
    assert done.returncode == 3
    assert ("failed to start" if sys.version_info >= (3, 12) else "Python 3.12") in done.stderr


def test_a_taken_port_fails_before_loading(tiny_recipe):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = run("apply", tiny_recipe, "--set", f"serving.port={taken.getsockname()[1]}")
    assert done.returncode == 1 and "cannot listen" in done.stderr and "Loading" not in done.stderr


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_start(tiny_recipe, tmp_path, sent):
    command = [*COMMAND, "apply", tiny_recipe, *settings("kernels=xla", "serving.port=0")]
    env = environment(LLMDEPLOY_CACHE=str(tmp_path))
    # A shell's background job ignores SIGINT, and its children would too.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env)
    signal.signal(signal.SIGINT, inherited)
    try:
        assert any("Compiling" in line for line in process.stderr)
        process.send_signal(sent)
        said = process.communicate(timeout=60)[1]
    finally:
        process.kill()
    assert process.returncode == 128 + sent and "Traceback" not in said and "Serving" not in said


def test_chat_answers_a_piped_prompt(smollm2):
    prompt = "What is the capital of France?\r\n".encode("utf-16")
    done = run("apply", "smollm2-135m", "--set", "serving.mode=chat", *GREEDY, stdin=prompt)
    assert done.stdout.startswith("The capital of France is Paris")


def test_chat_in_a_terminal_remembers_earlier_turns(smollm2):
    ours, theirs = pty.openpty()
    os.write(ours, b"My name is Zed. Say hello.\nWhat is my name?\n/exit\n")
    command = [*COMMAND, "apply", "smollm2-135m", "--set", "serving.mode=chat", *GREEDY]
    done = subprocess.run(
        command, stdin=theirs, capture_output=True, text=True, env=environment(), timeout=200
    )
    os.close(ours), os.close(theirs)
    first, second = (answer.removesuffix("\n") for answer in done.stdout.split("> ")[1:3])
    turns = [
        ("user", "My name is Zed. Say hello."),
        ("assistant", first),
        ("user", "What is my name?"),
    ]
    messages = [{"role": role, "content": content} for role, content in turns]
    with_history, alone = (
        "".join(smollm2.chat(m, temperature=0)) for m in (messages, messages[2:])
    )
    assert done.returncode == 0 and second == with_history != alone


def test_bench_sweeps_a_skeleton_with_random_weights(model_file, tmp_path):
    (recipe := tmp_path / "r.yaml").write_text(
        f"model: {{source: {model_file('gpt-oss-20b', 2)}, weights: random}}"
    )
    done = run(
        "bench",
        recipe,
        "--prompt",
        "8",
        "--gen",
        "2",
        "--depth",
        "0,70",
        "--streams",
        "1,3",
        "--repeat",
        "1",
        "--json",
    )
    rows = json.loads(done.stdout)
    assert [(r["prompt"], r["gen"], r["depth"], r["streams"]) for r in rows] == [
        (8, 2, d, s) for d in (0, 70) for s in (1, 3)
    ]
    assert all(row["prefill_tps"] > 0 and row["decode_tps"] > 0 for row in rows)


def test_output_is_utf8_in_any_locale(tiny_recipe):
    done = run("plan", tiny_recipe, LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    assert done.returncode == 0 and "█" in done.stdout


def test_schema_and_profiles_print():
    assert json.loads(run("schema").stdout)["title"] == "Recipe"
    assert "radeon-8060s" in run("profile", "list").stdout
    assert 'architecture = "sm_89"' in run("profile", "show", "RTX-4090").stdout
