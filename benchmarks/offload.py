"""Checks that experts in pinned host memory give the same tokens, and measures the link's use.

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

OFFLOAD = {"gpu_memory": "24 GiB", "placement": [{"regex": "_exps", "to": "host"}]}
REQUEST = {
    "prompt": list(range(200)),
    "n_predict": 128,
    "temperature": 0,
    "ignore_eos": True,
    "return_tokens": True,
}


def complete(recipe, folder):
    """Runs the request in batch mode, and returns the body of the response."""
    recipe_path = folder / "recipe.yaml"
    recipe_path.write_text(json.dumps(recipe))
    line = {"url": "/completion", "body": REQUEST}
    result = run("apply", recipe_path, stdin=json.dumps(line).encode())
    assert not result.returncode, result.stderr
    return json.loads(result.stdout)["response"]["body"]


def probe_profile(folder):
    path = folder / "profile.toml"
    path.write_text(run("profile", "probe").stdout)
    return str(path)


def compare(args, folder):
    model_path = folder / "model.gguf"
    make_gguf.write(args.model, model_path)
    recipe = {
        "model": {"source": str(model_path), "weights": "random"},
        "profile": args.profile or probe_profile(folder),
        "serving": {"mode": "batch", "context": 512, "parallel": 1},
    }
    on_gpu = complete(recipe, folder)
    offloaded = complete(recipe | OFFLOAD, folder)
    decode_tps = offloaded["timings"]["predicted_per_second"]

    plan = llmdeploy.plan(recipe | OFFLOAD)
    experts = plan.model.layers[-1].work(plan.model.hidden_size)[-1].experts
    pinned_tensors = [tensor for tensor in plan.tensors.values() if tensor.pinned]
    pinned_bytes = sum(sum(tensor.bytes.values()) for tensor in pinned_tensors)
    bytes_per_second = pinned_bytes * experts.top_k / experts.num_experts * decode_tps
    link_share = bytes_per_second / plan.profile.link.bandwidth.value
    print(f"Same tokens: {on_gpu['tokens'] == offloaded['tokens']}. {decode_tps:.1f} tokens/s.")
    print(f"{bytes_per_second / 1e9:.1f} GB/s, {link_share:.0%} of the link.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="gpt-oss-120b")
    parser.add_argument("--profile")
    with tempfile.TemporaryDirectory() as folder:
        compare(parser.parse_args(), Path(folder))


if __name__ == "__main__":
    main()
