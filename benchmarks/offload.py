"""Experts in pinned host memory: the same tokens as on the GPU, and their share of the link.

    python -m benchmarks.offload [--model NAME] [--profile PROFILE]

Without a profile, it probes this machine. The model is a header with random weights.
"""

import argparse
import json
import tempfile
from pathlib import Path

import llmdeploy
from tests.kit import make_gguf
from tests.kit.processes import run

CAPPED = {"gpu_memory": "24 GiB", "placement": [{"regex": "_exps", "to": "host"}]}
REQUEST = {"prompt": [*range(200)], "n_predict": 128, "temperature": 0, "ignore_eos": True}


def answer(recipe, folder):
    (path := folder / "recipe.yaml").write_text(json.dumps(recipe))
    line = {"url": "/completion", "body": REQUEST | {"return_tokens": True}}
    done = run("apply", path, stdin=json.dumps(line).encode())
    assert not done.returncode, done.stderr
    return json.loads(done.stdout)["response"]["body"]


def main(args, folder):
    make_gguf.write(args.model, header := folder / "model.gguf")
    if not args.profile:
        (probed := folder / "profile.toml").write_text(run("profile", "probe").stdout)
    recipe = {
        "model": {"source": str(header), "weights": "random"},
        "profile": args.profile or str(probed),
        "serving": {"mode": "batch", "context": 512, "parallel": 1},
    }
    whole, capped = answer(recipe, folder), answer(recipe | CAPPED, folder)
    plan, speed = llmdeploy.plan(recipe | CAPPED), capped["timings"]["predicted_per_second"]
    experts = plan.model.layers[-1].experts
    pinned = sum(sum(t.bytes.values()) for t in plan.tensors.values() if t.pinned)
    rate = pinned * experts.used / experts.count * speed
    print(f"Same tokens: {whole['tokens'] == capped['tokens']}. {speed:.1f} tokens/s.")
    print(f"{rate / 1e9:.1f} GB/s, {rate / plan.profile.link.bandwidth.value:.0%} of the link.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="gpt-oss-120b")
    parser.add_argument("--profile")
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch))
