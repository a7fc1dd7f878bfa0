"""Two hosts as two processes on loopback, each with an emulated GPU."""

import signal
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.kit.logits import random_tokens
from tests.kit.processes import COMMAND, environment, raw, run, server, settings
from tests.kit.reference import Reference


def cluster_setting():
    """Makes the profile one of two hosts, whose coordinator has a free port."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        coordinator = f"127.0.0.1:{unused.getsockname()[1]}"
    return f"profile.cluster={{hosts: 2, coordinator: '{coordinator}', bandwidth: 10 GB/s}}"


def cached_tokens_with_right_logprobs(leader, model):
    body = {"prompt": random_tokens(20), "n_predict": 3, "temperature": 0, "n_probs": 100}
    answer = raw(leader, "POST", "/completion", body)[1]
    steps = answer["completion_probabilities"]
    logits = Reference(model).logits(random_tokens(20) + [step["id"] for step in steps])[19:-1]
    for step, row in zip(steps, logits, strict=True):
        expected = row - np.logaddexp.reduce(row)
        errors = [abs(top["logprob"] - expected[top["id"]]) for top in step["top_logprobs"]]
        assert max(errors) < 2e-3
    return answer["tokens_cached"]


@pytest.mark.parametrize(("split", "ending"), [("layer", "stop"), ("tensor", "lose")])
def test_two_hosts_give_one_devices_logits_and_end_together(tiny, tiny_recipe, split, ending):
    cluster = settings("profile=emulated", "profile.gpus.0.count=1", cluster_setting())
    sizes = settings("serving.parallel=1", "serving.context=64", "quantization.kv_cache=f32")
    sizes += settings("serving.host_cache_tokens=1k")
    arguments = (tiny_recipe, *cluster, *settings(f"split={split}"), *sizes)
    command = [*COMMAND, "apply", *arguments, "--rank", "1", *settings("serving.port=0")]
    with (
        tempfile.NamedTemporaryFile("a") as log,
        subprocess.Popen(command, stderr=log, env=environment()) as follower,
    ):
        try:
            with server(*arguments, "--rank", 0) as leader:
                assert cached_tokens_with_right_logprobs(leader, tiny) == 0
                assert cached_tokens_with_right_logprobs(leader, tiny) == 19
                # This evicts the pool's one page, so the next hit comes from each host's cache.
                raw(leader, "POST", "/completion", {"prompt": [1, 2], "n_predict": 1})
                assert cached_tokens_with_right_logprobs(leader, tiny) == 19
                if ending == "lose":
                    follower.send_signal(signal.SIGKILL)
                    assert leader.wait(45) == 1 and "error: rank 0 lost a peer" in leader.log()
            if ending == "stop":
                assert follower.wait(30) == 0, Path(log.name).read_text()
        finally:
            follower.kill()


def test_hosts_with_different_weights_refuse_to_start(tiny, tiny_recipe, tmp_path):
    edited = bytearray(tiny.read_bytes())
    edited[-1000] ^= 1
    other_model = tmp_path / tiny.name
    other_model.write_bytes(edited)
    keys = settings("profile=emulated", cluster_setting(), "split=layer", "serving.mode=batch")

    def apply(rank, model):
        return run("apply", tiny_recipe, *keys, "--set", f"model.source={model}", "--rank", rank)

    with ThreadPoolExecutor(2) as pool:
        leader, follower = pool.map(apply, (0, 1), (tiny, other_model))
    assert leader.returncode == 2 and "model files differ" in leader.stderr and follower.returncode
    assert leader.stdout == ""
