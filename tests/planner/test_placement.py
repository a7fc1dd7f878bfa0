"""The planner's choices on the published models' headers."""

import json
import random
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import llmdeploy
from llmdeploy.spec.loading import builtin_names
from tests.kit.processes import run

SHIPPED = [name for name in builtin_names("recipes") if not name.startswith("smollm2")]
SKELETONS = "gpt-oss-20b gpt-oss-120b deepseek-v3.1 kimi-k2 qwen3.6-27b llama-3-8b".split()  # noqa: SIM905


@pytest.fixture(scope="session")
def plan_for(model_file):
    def plan(name, profile, *settings, **keys):
        recipe = {"model": {"source": model_file(name)}, "profile": profile}
        return llmdeploy.plan(recipe | keys, settings)

    return plan


def places(plan, part):
    return {t.place for name, t in plan.tensors.items() if part in name and name.endswith("weight")}


@pytest.mark.parametrize("name", SHIPPED)
def test_each_shipped_recipe_fits_with_all_but_experts_on_the_gpu(model_file, name):
    skeleton = next(each for each in SKELETONS if name.startswith(each))
    plan = llmdeploy.plan(name, [f"model.source={model_file(skeleton)}"])
    assert plan.fits and all(place.startswith("gpu") for place in places(plan, "attn_"))
    off = {"deepseek-v3.1-gh200": "host", "kimi-k2-gh200": "host", "gpt-oss-20b-rtx-3070": "cpu"}
    assert places(plan, "_exps") & {"host", "cpu"} == ({off[name]} if name in off else set())
    assert bool(plan.split) == ("-2x-" in name or "-8x-" in name)


def test_deepseek_fills_the_gpu_and_beats_the_rule_of_thumb(plan_for):
    ours = plan_for("deepseek-v3.1", "gh200-144g")
    by_hand = plan_for("deepseek-v3.1", "gh200-144g", placement=[{"regex": "exps", "to": "host"}])
    assert 0.93 <= ours.memory["gpu:0"].total / ours.memory["gpu:0"].capacity <= 1
    assert ours.predicted.decode_tps > 1.3 * by_hand.predicted.decode_tps
    assert ours.predicted.bottleneck == "host link"
    assert (by_hand.rules[0].tensors, by_hand.rules[0].bytes) == (
        174,
        by_hand.memory["host"].weights,
    )


@settings(max_examples=15)
@given(st.integers(4, 40), st.randoms())
def test_rules_and_a_cap_always_hold_and_every_byte_is_somewhere(plan_for, gib, rng: random.Random):
    rules = [
        {
            "match": f"*{part}*",
            "layers": f"{(first := rng.randrange(30))}-{first + 5}",
            "to": rng.choice(["gpu", "host", "cpu"]),
        }
        for part in rng.sample(["attn_q", "ffn_up_exps", "ffn_down_exps", "ffn_gate_inp"], 2)
    ]
    plan = plan_for(
        "gpt-oss-120b", "h100", "serving.context=4k", placement=rules, gpu_memory=f"{gib} GiB"
    )
    assert plan.memory["gpu:0"].capacity == gib << 30 and (plan.fits or gib < 8)
    for rule in rules:
        first = int(rule["layers"].partition("-")[0])
        name = f"blk.{first}.{rule['match'].strip('*')}.weight"
        assert plan.tensors[name].place == rule["to"].replace("gpu", "gpu:0")
    for pool, memory in plan.memory.items():
        assert memory.weights == sum(t.bytes.get(pool, 0) for t in plan.tensors.values())
    assert plan.memory["gpu:0"].total > (gib - 1.2) * 2**30


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ("[{match: ffn_up, to: cpu}]", r"placement.0: .*no tensor.*did you mean '\*ffn_up\*'"),
        ("[{match: '*_exps*', to: cpu}]", "placement.0: this rule matches no tensor"),
        ("[{layers: 40-50, to: cpu}]", "the layers are 0-31"),
        (
            "[{regex: ffn, to: cpu}, {match: '*ffn_up*', to: gpu}]",
            "placement.1: .*hidden: placement.0",
        ),
        ("[{regex: '(', to: cpu}]", "placement.0.regex: not a valid"),
        ("[{regex: ffn, to: 'gpu:1'}]", "there is no gpu:1"),
        ("[{regex: ffn, to: hots}]", "did you mean 'host'"),
        ("[{layers: 9-3, to: cpu}]", "rising range"),
    ],
)
def test_a_useless_rule_is_an_error(plan_for, rules, message):
    with pytest.raises(llmdeploy.InputError, match=message):
        plan_for("llama-3-8b", "h100", f"placement={rules}")


def test_each_advised_change_fits(plan_for):
    asked = "llama-3-8b", "rtx-3070", "serving.context=128k", "profile.host.memory=32 GiB"
    plan = plan_for(*asked)
    assert not plan.fits and len(plan.remedies) == 4 and plan.remedies[0] in plan.shortfall()
    for remedy in plan.remedies:
        assert plan_for(*asked, *remedy.replace("--set", "").split()).fits
    assert not plan_for("kimi-k2", "rtx-4090").remedies


def test_one_pool_is_counted_once(plan_for):
    plan = plan_for("gpt-oss-120b", "dgx-spark", placement=[{"layers": "0-9", "to": "cpu"}])
    assert plan.fits and sum(pool.capacity for pool in plan.memory.values()) == 128e9
    assert not plan_for("deepseek-v3.1", "radeon-8060s").fits


def test_splits_follow_the_shares_and_the_links(plan_for):
    def two(*settings):
        return plan_for(
            "qwen3.6-27b", "h100", "profile.gpus.0.count=2", "serving.context=4k", *settings
        )

    first, second = (two("shares=[3, 1]").memory[f"gpu:{n}"] for n in range(2))
    assert 2.7 < (first.weights + first.cache) / (second.weights + second.cache) < 3.3
    assert two("profile.link.peers=450 GB/s").split == "tensor"
    assert two("profile.link.bandwidth=1 GB/s").split is None
    assert two("profile.link.bandwidth=1 GB/s", "gpu_memory=12 GiB").split == "layer"


def test_the_models_own_sampling_defaults_yield_to_the_recipes(tiny, tmp_path):
    from tests.kit.editing import rewrite

    stored = {
        "general.sampling.temp": 0.6,
        "general.sampling.top_k": 20,
        "general.sampling.top_p": 7.0,
    }
    path = rewrite(tiny, tmp_path / "m.gguf", stored)
    sampling = llmdeploy.plan(
        {"model": {"source": path}}, ["serving.sampling.top_k=0"]
    ).serving.sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p) == (0.6, 0, 1)


def test_a_profile_in_git_follows_its_branch_and_works_offline(tiny, tmp_path):
    (repository := tmp_path / "lab").mkdir()

    def commit(memory, parent="../base.toml"):
        (repository / "cards").mkdir(exist_ok=True)
        (repository / "cards/a.toml").write_text(
            f'extends = "{parent}"\n[gpus.0]\nmemory = "{memory} GiB"\n'
        )
        (repository / "base.toml").write_text('extends = "h100"\n')
        git = "git -c user.name=test -c user.email=test@example.com"
        script = (
            f"{git} init -qb main && {git} add . && {git} commit -qm profile && git rev-parse HEAD"
        )
        return subprocess.check_output(script, shell=True, cwd=repository, text=True).strip()

    def planned(revision):
        address = f"git+file://{repository}@{revision}#cards/a.toml"
        plan = llmdeploy.plan({"model": {"source": tiny}, "profile": address})
        return (
            int(plan.profile.gpu.memory.value) >> 30,
            plan.profile_commits[address],
            len(plan.notices),
        )

    first = commit(10)
    assert planned("main") == (10, first, 0)
    second = commit(20)
    assert (planned("main"), planned(first[:10])) == ((20, second, 0), (10, first, 0))
    with pytest.raises(llmdeploy.InputError, match="no branch, tag or commit 'other'"):
        planned("other")
    outside = commit(30, "../../../outside.toml")
    with pytest.raises(llmdeploy.InputError, match="its own repository"):
        planned(outside)
    subprocess.check_call(["git", "reset", "-q", "--hard", second], cwd=repository)
    planned("main")
    repository.rename(tmp_path / "gone")
    assert (planned("main"), planned(first)) == ((20, second, 1), (10, first, 0))


def test_a_probed_profile_plans_with_nothing_assumed(tiny_recipe, tmp_path):
    (path := tmp_path / "mine.toml").write_text(run("profile", "probe").stdout)
    plan = json.loads(run("plan", tiny_recipe, "--json", "--set", f"profile={path}").stdout)
    assert (plan["profile"]["name"], plan["predicted"]["assumed"]) == ("mine", [])


@pytest.mark.parametrize(("profile", "dequantizes"), [("rtx-3070", False), ("rtx-4080", True)])
def test_the_gemm_route_pushes_no_matrix_off_the_gpu(model_file, profile, dequantizes):
    plan = llmdeploy.plan({"model": {"source": model_file("llama-3-8b")}, "profile": profile})
    assert plan.fits and bool(plan.kernels.dequantized_bytes) == dequantizes
    assert {t.place for name, t in plan.tensors.items() if name.startswith("blk.")} == {"gpu:0"}
