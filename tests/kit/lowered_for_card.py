"""Compiles a step for an absent card twice: as a worker lowers it, and as this process does.

python -m tests.kit.lowered_for_card PROFILE MODEL.gguf CARDS [KEY=VALUE ...]

It prints what the two optimized programs consist of, as a last line of JSON.
"""

import json
import re
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import jax

import llmdeploy
from llmdeploy.runner.lowering import lowered_step
from llmdeploy.runner.model_runner import trace_step
from llmdeploy.runner.sites import Devices, Sites
from llmdeploy.spec.machine import instruction_sets
from tests.kit.absent_gpu import AbsentGpu


def summary(card, sites, schedule):
    """Each instruction by its shape, memory space and kind, and each executable's memory."""
    instructions, memory, new_kernels = Counter(), [], 0
    stand_ins = sites.all_devices.gpus != card.devices
    for place, traced in sites.staged(schedule).traced.values():
        if sites.all_devices.cpu not in place.device_set:
            lowered = traced.lower(lowering_platforms=("cuda",))
            if stand_ins:
                lowered = card.retargeted(lowered, sites.ops("gpu:0").compiler_options)
            compiled, report = card.compile(lowered)
            new_kernels += len(report["cubins"])
            found = re.findall(r" = (.+? [a-z][\w-]+)\(", compiled.as_text())
            # JAX 0.12 passes a table as an argument, unless the function is exported.
            instructions.update(x for x in found if not x.endswith((" parameter", " constant")))
            sizes = compiled.memory_analysis()
            kinds = ("temp", "alias", "output", "host_argument", "host_temp")
            memory.append({kind: getattr(sizes, f"{kind}_size_in_bytes") for kind in kinds})
    return {"instructions": instructions, "memory": memory, "new_kernels": new_kernels}


def main(profile, model, cards, *settings):
    own = [f"profile.gpus.0.count={cards}", f"profile.host.instruction_set={instruction_sets()[0]}"]
    plan = llmdeploy.plan({"model": {"source": model}, "profile": profile}, [*own, *settings])
    card, shape = AbsentGpu(plan.kernels.target, int(cards)), plan.capacity.steps[0]
    # An absent card forgets that memory is pinned, so CPU devices stand in until the lowering.
    pinned = any(tensor.pinned for tensor in plan.tensors.values())
    sites = Sites(plan, Devices(jax.devices()[0], jax.devices()[1:] if pinned else card.devices))
    with ThreadPoolExecutor(2) as pool:
        schedules = {"worker": lowered_step(sites, shape, None if pinned else pool)}
    schedules["here"] = trace_step(sites, shape)
    print(json.dumps({name: summary(card, sites, each) for name, each in schedules.items()}))


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    main(*sys.argv[1:])
