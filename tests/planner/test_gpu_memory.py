"""A plan that fills a card fits it, by the rules of the driver and of XLA's allocators."""

import json
import random
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace

import pytest
from jaxlib import xla_client

import llmdeploy
from llmdeploy.deploy import records
from llmdeploy.deploy.planning import memory_by_pool, plan_deployment
from llmdeploy.planner.occupancy import beside_others, plan_here
from llmdeploy.plans.saved import plan_as_json
from llmdeploy.runner.machine_check import allocator_settings
from llmdeploy.spec import machine
from llmdeploy.spec.loading import load_recipe
from tests.kit import fake_cards, processes
from tests.kit.fake_cards import FakeCard

MIB = 1 << 20
CONTEXT = 520  # MiB that CUDA takes outside XLA's pool
# `reserved` is what public logs show CUDA's total to lack.
CARDS = {
    "h100": FakeCard("NVIDIA H100 80GB HBM3", "9.0", 81559, 469),
    "h200": FakeCard("NVIDIA H200", "9.0", 143771, 698),
    "gh200-96g": FakeCard("NVIDIA GH200 480GB", "9.0", 97871, 1103),
    "rtx-3070": FakeCard("NVIDIA GeForce RTX 3070", "8.6", 8192, 410),
    "rtx-4090": FakeCard("NVIDIA GeForce RTX 4090", "8.9", 24564, 490),
    "rtx-5090": FakeCard("NVIDIA GeForce RTX 5090", "12.0", 32607, 497),
}
RTX = CARDS["rtx-4090"]
SMALL = ["serving.context=2k", "serving.parallel=1", "profile.host.memory=512 GiB"]


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "has_plugin", lambda backend: True)
    monkeypatch.setenv("LLMDEPLOY_STATE", str(tmp_path / "state"))
    return lambda *cards: fake_cards.install(tmp_path, monkeypatch, *cards)


@pytest.fixture
def big(model_file, tmp_path):
    """Larger than an RTX card, so that the planner fills one."""
    path = tmp_path / "big.yaml"
    path.write_text(f"name: big\nmodel: {{source: {model_file('gpt-oss-120b')}}}\n")
    return str(path)


@pytest.fixture
def deployment():
    """Records a live process as a deployment, and returns its pid."""
    with ExitStack() as stack:

        def start(name, gpu_mib, ready=True):
            memory = {"gpu:0": gpu_mib * MIB}
            record = records.DeploymentRecord(
                name=name, run="1", pid=1, rank=0, identity="", memory=memory
            )
            records.deployment_folder(name).mkdir(parents=True)
            if ready:
                record.ready_file.touch()
            with record.plan_file.open("w") as mark:
                waiting = [sys.executable, "-c", "import sys; sys.stdin.read()"]
                process = subprocess.Popen(waiting, stdin=subprocess.PIPE, stdout=mark)
            stack.enter_context(process)
            record.model_copy(update={"pid": process.pid}).save()
            return process.pid

        yield start


def assert_runs_on(plan, card):
    """XLA's pool holds the plan's arrays, and leaves the context and the code their room."""
    fraction = float(allocator_settings(plan, 0, {})["XLA_CLIENT_MEM_FRACTION"])
    pool, planned = fraction * (card.total - card.reserved), plan.memory["gpu:0"]
    assert plan.fits
    assert pool >= (planned.weights + planned.cache + planned.scratch) / MIB + 200
    assert pool + CONTEXT + 200 <= card.free


@pytest.mark.parametrize("automatic", [False, True])
@pytest.mark.parametrize("name", CARDS)
def test_a_plan_that_fills_a_card_fits_it(install, model_file, name, automatic):
    install(card := CARDS[name])
    recipe = {"model": {"source": model_file("llama-3-8b", 2)}, "serving": {"context": 2048}}
    settings = [f"profile={'auto' if automatic else name}", "profile.host.memory=64 GiB"]
    plan = llmdeploy.plan(recipe, settings)
    pool = plan.memory["gpu:0"]
    full = pool.model_copy(update={"cache": pool.cache + pool.capacity - pool.total})
    assert_runs_on(plan.model_copy(update={"memory": plan.memory | {"gpu:0": full}}), card)
    assert full.total / MIB > 0.99 * card.free


@pytest.mark.parametrize("profile", ["auto", "rtx-4090"])
def test_other_programs_are_planned_around(install, big, profile):
    install(card := replace(RTX, processes={1: 3000}, unlisted=700))
    settings = [f"profile={profile}", *SMALL]
    wanted = plan_deployment(big, settings)
    assert_runs_on(wanted.plan, card)
    assert wanted.plan.memory["gpu:0"].capacity / MIB > card.free - 400
    assert wanted.plan.notices[-1] == "Other programs hold 3.61 GiB of gpu:0."
    assert plan_here(load_recipe(big, settings)) == wanted.plan
    with pytest.raises(llmdeploy.MachineError, match="other programs hold 3.61 GiB"):
        allocator_settings(wanted.alone, 0, {})
    assert not beside_others(wanted.alone, None).fits
    # A detached server reads its saved plan a moment later, when the desktop has grown a little.
    install(replace(card, unlisted=800))
    assert beside_others(wanted.plan, None).fits
    assert plan_deployment(big, settings).identity() == wanted.identity()


def test_the_command_line_says_what_other_programs_hold(install, big):
    install(replace(RTX, unlisted=4096))
    done = processes.run("plan", big, "--json", *processes.settings("profile=rtx-4090", *SMALL))
    assert done.returncode == 0 and "Other programs hold 4.00 GiB of gpu:0" in done.stderr
    assert json.loads(done.stdout)["memory"]["gpu:0"]["capacity"] < (RTX.total - 4096) * MIB


def test_a_plan_for_another_card_ignores_this_one(install, big):
    install(replace(RTX, name="NVIDIA GeForce RTX 4060", total=8188, unlisted=2000))
    wanted = plan_deployment(big, ["profile=rtx-4090", *SMALL])
    assert wanted.plan == wanted.alone


@pytest.mark.parametrize(
    ("ready", "listed", "held"),
    [(True, True, 5900), (True, False, 5900), (False, True, 5900), (False, True, 0)],
)
def test_a_deployment_is_counted_once(install, deployment, big, ready, listed, held):
    pid = deployment("other", 6000, ready)
    install(replace(RTX, processes={pid if listed else 1: held}))
    wanted = plan_deployment(big, SMALL)
    capacities = [plan.memory["gpu:0"].capacity for plan in (wanted.alone, wanted.plan)]
    assert capacities[0] - capacities[1] == 6000 * MIB
    assert wanted.plan.notices[-1] == "Other deployments (other) hold 5.86 GiB of gpu:0."
    again = beside_others(wanted.plan, None, [])  # as its own process sees it, once `other` ends
    assert again.fits


@pytest.mark.parametrize("listed", [True, False])
def test_a_replaced_deployment_gives_its_memory_back(install, deployment, big, listed):
    install(RTX)
    planned = memory_by_pool(plan_deployment(big, SMALL).plan, 0)["gpu:0"] // MIB
    pid = deployment("big", planned)
    install(replace(RTX, processes={pid if listed else 1: planned - 100}))
    wanted = plan_deployment(big, SMALL)
    assert wanted.plan == wanted.alone
    assert plan_deployment(big, SMALL, replacing=False).plan.memory["gpu:0"].capacity < 2000 * MIB


def test_a_saved_plan_does_not_make_room_for_a_deployment_twice(install, deployment, big, tmp_path):
    install(replace(RTX, processes={deployment("other", 6000): 5900}))
    (saved := tmp_path / "plan.json").write_text(plan_as_json(plan_deployment(big, SMALL).plan))
    assert plan_deployment(str(saved), []).plan.fits


def test_cards_with_unequal_room_allocate_as_they_go(install, big):
    settings = ["split=layer", *SMALL]
    install(CARDS["h100"], CARDS["h100"])
    even = allocator_settings(plan_deployment(big, settings).plan, 0, {})
    assert "XLA_PYTHON_CLIENT_ALLOCATOR" not in even
    install(CARDS["h100"], replace(CARDS["h100"], unlisted=70_000))
    uneven = allocator_settings(plan_deployment(big, settings).plan, 0, {})
    assert uneven["XLA_PYTHON_CLIENT_ALLOCATOR"] == "cuda_async"


def test_an_amd_card_reports_what_is_in_use(tmp_path, monkeypatch):
    files = {
        "nodes/1/properties": "gfx_target_version 110000\ndrm_render_minor 128",
        "nodes/1/mem_banks/0/properties": f"size_in_bytes {24560 * MIB}",
        "drm/renderD128/device/mem_info_vram_used": f"{900 * MIB}\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "_AMD_NODES", tmp_path / "nodes")
    monkeypatch.setattr(machine, "_DRM", tmp_path / "drm")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert [card.free for card in machine.cards()] == [23660 * MIB]


@pytest.mark.parametrize("name", ["XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"])
@pytest.mark.parametrize("value", ["0.5", ""])
def test_jax_accepts_a_fraction_that_the_user_has_set(install, big, monkeypatch, name, value):
    install(RTX)
    settings = allocator_settings(plan_deployment(big, SMALL).plan, 0, {name: value})
    for variable, text in ({name: value} | settings).items():
        monkeypatch.setenv(variable, text)
    fraction = xla_client.generate_pjrt_gpu_plugin_options()["memory_fraction"]
    assert fraction == 0.5 if value else 0.9 < fraction < 0.97


class PinnedPool:
    """XLA's best-fit allocator. Its regions double, are never returned, and stop at the limit."""

    def __init__(self, limit):
        self.left, self.next_region, self.free = limit, 2 * MIB, []

    def allocate(self, size, keep):
        if not any(chunk >= size for chunk in self.free):
            self._add_region(size)
        if keep:
            chunk = min(chunk for chunk in self.free if chunk >= size)
            self.free.remove(chunk)
            if chunk >= 2 * size or chunk - size >= 128 * MIB:  # or else it is not split
                self.free.append(chunk - size)

    def _add_region(self, size):
        if size > self.left:
            raise MemoryError
        large_enough = size <= self.next_region
        while size > self.next_region:
            self.next_region *= 2
        self.free.append(min(self.next_region, self.left))
        self.left -= self.free[-1]
        if large_enough:
            self.next_region *= 2


def pinned_limit(plan):
    return int(allocator_settings(plan, 0, {})["XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"]) << 30


def test_copies_of_any_sizes_can_be_staged(install, model_file):
    install(RTX)
    plan = llmdeploy.plan({"model": {"source": model_file("llama-3-8b", 2)}}, SMALL)
    small = PinnedPool(1 << 30)
    small.allocate(400 * MIB, keep=False)
    with pytest.raises(MemoryError):
        small.allocate(630 * MIB, keep=False)
    rng = random.Random(0)
    for _ in range(200):
        pool = PinnedPool(pinned_limit(plan))
        for size in sorted(int(2 ** rng.uniform(10, 30)) for _ in range(rng.randrange(60))):
            pool.allocate(size, keep=False)
        pool.allocate((1 << 30) - 1, keep=False)


@pytest.mark.parametrize("model", ["gpt-oss-20b", "gpt-oss-120b", "deepseek-v3.1", "qwen3.6-27b"])
def test_pinned_weights_load_within_the_limit(install, model_file, model):
    install(CARDS["h100"])
    placement = [{"regex": "exps|token_embd|ffn_down", "to": "host"}]
    plan = llmdeploy.plan({"model": {"source": model_file(model)}, "placement": placement}, SMALL)
    pool = PinnedPool(pinned_limit(plan))
    for tensor in sorted(plan.tensors.values(), key=lambda tensor: tensor.pinned):
        size = sum(tensor.bytes.values())
        if tensor.pinned or size < 1 << 30:
            pool.allocate(size, keep=tensor.pinned)
    assert pinned_limit(plan) - pool.left <= plan.memory["host"].total
