"""Two processes on loopback, each with an emulated GPU."""

import signal
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.kit.logits import ids
from tests.kit.processes import COMMAND, environment, raw, run, server, settings
from tests.kit.reference import Reference


@pytest.mark.parametrize(("split", "ending"), [("layer", "stop"), ("tensor", "lose")])
def test_two_hosts_give_one_devices_logits_and_end_together(tiny, tiny_recipe, split, ending):
    with socket.create_server(("127.0.0.1", 0)) as free:
        cluster = (
            f"{{hosts: 2, coordinator: '127.0.0.1:{free.getsockname()[1]}', bandwidth: 10 GB/s}}"
        )
    keys = (
        "profile=emulated",
        "profile.gpus.0.count=1",
        f"profile.cluster={cluster}",
        f"split={split}",
    )
    arguments = (
        tiny_recipe,
        *settings(*keys, "serving.parallel=1", "serving.context=64", "quantization.kv_cache=f32"),
    )
    command = [*COMMAND, "apply", *arguments, "--rank", "1", *settings("serving.port=0")]
    with (
        tempfile.NamedTemporaryFile("a") as log,
        subprocess.Popen(command, stderr=log, env=environment()) as second,
    ):
        try:
            with server(*arguments, "--rank", 0) as first:
                for _ in range(2):  # the second from the prefix cache
                    ask = {"prompt": ids(20), "n_predict": 3, "temperature": 0, "n_probs": 100}
                    steps = raw(first, "POST", "/completion", ask)[1]["completion_probabilities"]
                    logits = Reference(tiny).logits(ids(20) + [step["id"] for step in steps])[19:-1]
                    for step, row in zip(steps, logits, strict=True):
                        exact = row - np.logaddexp.reduce(row)
                        assert (
                            max(
                                abs(top["logprob"] - exact[top["id"]])
                                for top in step["top_logprobs"]
                            )
                            < 2e-3
                        )
                if ending == "lose":
                    second.send_signal(signal.SIGKILL)
                    assert first.wait(45) == 1 and "error: rank 0 lost a peer" in first.log()
            assert ending == "lose" or second.wait(30) == 0, Path(log.name).read_text()
        finally:
            second.kill()


def test_hosts_with_different_weights_refuse_to_start(tiny, tiny_recipe, tmp_path):
    edited = bytearray(tiny.read_bytes())
    edited[-1000] ^= 1
    (other := tmp_path / tiny.name).write_bytes(edited)
    with socket.create_server(("127.0.0.1", 0)) as free:
        coordinator = f"127.0.0.1:{free.getsockname()[1]}"
    cluster = f"profile.cluster={{hosts: 2, coordinator: '{coordinator}', bandwidth: 10 GB/s}}"
    keys = settings("profile=emulated", cluster, "split=layer", "serving.mode=batch")

    def apply(rank, model):
        return run("apply", tiny_recipe, *keys, "--set", f"model.source={model}", "--rank", rank)

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(apply, (0, 1), (tiny, other))
    assert first.returncode == 2 and "model files differ" in first.stderr and second.returncode
    assert first.stdout == ""
