"""`llmdeploy apply` in the foreground: how a start fails, and the terminal chat."""

import os
import pty
import signal
import socket
import subprocess

import pytest

from llmdeploy.spec.machine import has_plugin
from tests.kit.processes import COMMAND, environment, run, settings

GREEDY_CHAT = settings(
    "serving.mode=chat",
    "serving.sampling.temperature=0",
    "serving.context=2k",
    "serving.parallel=1",
)


@pytest.fixture
def rtx_4090(tmp_path):
    """The environment variables of a machine whose nvidia-smi reports that GPU."""
    program = tmp_path / "bin" / "nvidia-smi"
    program.parent.mkdir()
    program.write_text("#!/bin/sh\necho 'NVIDIA GeForce RTX 4090, 8.9, 24564'\n")
    program.chmod(0o755)
    return {
        "PATH": f"{program.parent}{os.pathsep}{os.environ['PATH']}",
        "CUDA_VISIBLE_DEVICES": "0",
    }


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        pytest.param("profile=h100", "it has no GPU, not H100", marks=pytest.mark.quick),
        ("profile.host.cores=256", "usable cores"),
    ],
)
def test_apply_refuses_a_plan_for_another_machine(tiny_recipe, setting, reason):
    result = run("apply", tiny_recipe, *settings(setting, "serving.port=0"))
    assert result.returncode == 3 and reason in result.stderr


def test_a_gpu_without_its_plugin_runs_on_the_cpu_and_says_so(tiny_recipe, rtx_4090):
    if has_plugin("cuda"):
        pytest.skip("a CUDA plugin is installed")
    result = run("apply", tiny_recipe, "--set", "serving.mode=batch", **rtx_4090)
    assert result.returncode == 0 and "on cpu (" in result.stderr
    assert "RTX 4090" in result.stderr and "'.[cuda13]'" in result.stderr


def test_a_plugin_that_fails_to_start_never_falls_back_to_the_cpu(tiny_recipe, rtx_4090, tmp_path):
    site = tmp_path / "site"
    dist_info = site / "jax_cuda13_pjrt-1.dist-info"
    dist_info.mkdir(parents=True)
    (dist_info / "METADATA").write_text("Name: jax-cuda13-pjrt\nVersion: 1\n")
    result = run("apply", tiny_recipe, "--set", "serving.port=0", PYTHONPATH=str(site), **rtx_4090)
    assert result.returncode == 3
    assert "failed to start" in result.stderr


def test_a_taken_port_fails_before_loading(tiny_recipe):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run("apply", tiny_recipe, "--set", f"serving.port={taken.getsockname()[1]}")
    assert result.returncode == 1
    assert "cannot listen" in result.stderr and "Loading" not in result.stderr


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_compilation_ends_the_command(tiny_recipe, tmp_path, signal_number):
    command = [*COMMAND, "apply", tiny_recipe, *settings("kernels=xla", "serving.port=0")]
    env = environment(LLMDEPLOY_CACHE=str(tmp_path))
    # A shell's background job ignores SIGINT, and its children would too.
    old_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env)
    signal.signal(signal.SIGINT, old_handler)
    try:
        assert any("Compiling" in line for line in process.stderr)
        process.send_signal(signal_number)
        _, stderr = process.communicate(timeout=60)
    finally:
        process.kill()
    assert process.returncode == 128 + signal_number
    assert "Traceback" not in stderr and "Serving" not in stderr


def test_chat_answers_a_piped_prompt(smollm2):
    prompt = "What is the capital of France?\r\n".encode("utf-16")
    result = run("apply", "smollm2-135m", *GREEDY_CHAT, stdin=prompt)
    assert result.stdout.startswith("The capital of France is Paris")


def test_chat_in_a_terminal_remembers_earlier_turns(smollm2):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"My name is Zed. Say hello.\nWhat is my name?\n/exit\n")
    command = [*COMMAND, "apply", "smollm2-135m", *GREEDY_CHAT]
    result = subprocess.run(
        command, stdin=terminal, capture_output=True, text=True, env=environment(), timeout=200
    )
    os.close(keyboard)
    os.close(terminal)
    first, second = (answer.removesuffix("\n") for answer in result.stdout.split("> ")[1:3])
    messages = [
        {"role": "user", "content": "My name is Zed. Say hello."},
        {"role": "assistant", "content": first},
        {"role": "user", "content": "What is my name?"},
    ]
    with_history = "".join(smollm2.chat(messages, temperature=0))
    without_history = "".join(smollm2.chat(messages[2:], temperature=0))
    assert result.returncode == 0 and second == with_history != without_history
