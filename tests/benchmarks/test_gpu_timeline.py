"""The GPU benchmark's table of a step's kernels, from a made-up profile."""

import jax
import pytest

import llmdeploy
from benchmarks.gpu.timeline import gpu_events, kernel_table

pytestmark = pytest.mark.gpu_kernels


def test_a_timeline_is_matched_with_the_step(model_file):
    model = {"source": model_file("llama-3-8b", 1), "weights": "random"}
    plan = llmdeploy.plan({"model": model, "profile": "h100"})
    names = ["loop_fusion_3", "matvec_mosaic_gpu_kernel", "attention_mosaic_gpu_kernel"]
    # Each event's name, start and duration in microseconds. The last starts early.
    kernels = [(0, 0, 2), (1, 3, 5), (2, 8, 5), (1, 13, 5), (1, 18, 30), (1, 48, 20), (1, 60, 158)]
    events = " ".join(
        f"events {{ metadata_id: {name + 1} offset_ps: {start}000000 duration_ps: {us}000000 }}"
        for name, start, us in [(name, start + 1, us) for name, start, us in kernels]
    )
    metadata = " ".join(
        f'event_metadata {{ key: {i} value {{ id: {i} name: "{name}" }} }}'
        for i, name in enumerate(names, 1)
    )
    text = f'planes {{ name: "/device:GPU:0" lines {{ name: "Stream #7" {events} }} {metadata} }}'
    data = jax.profiler.ProfileData.from_text_proto(text)
    table = kernel_table(plan, plan.capacity.steps[0], gpu_events(data))
    head = table["matvec, 1 in project(Q6_K 128256x4096) for 1 token"]
    assert len(table) == 7 and head["us each"] == pytest.approx(150)
    assert head["GB/s"] == pytest.approx(128256 * 4096 * 210 / 256 / 150e3)
    assert head["% of limit"] == pytest.approx(100 * head["GB/s"] / 3350)
    assert sum(row["idle us before"] for row in table.values()) == pytest.approx(1)
