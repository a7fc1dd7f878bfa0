"""A recipe's placement rules are obeyed, and one that can have no effect is an error."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import llmdeploy

PROJECTIONS = ["attn_q", "ffn_up_exps", "ffn_down_exps", "ffn_gate_inp"]


@settings(max_examples=15)
@given(gpu_gib=st.integers(4, 40), rng=st.randoms())
def test_rules_and_gpu_memory_are_obeyed_and_every_byte_is_counted(plan_for, gpu_gib, rng):
    rules = []
    expected_places = {}
    for projection in rng.sample(PROJECTIONS, 2):
        layer = rng.randrange(30)
        place = rng.choice(["gpu", "host", "cpu"])
        rules.append({"match": f"*{projection}*", "layers": f"{layer}-{layer + 5}", "to": place})
        expected_places[f"blk.{layer}.{projection}.weight"] = "gpu:0" if place == "gpu" else place
    plan = plan_for(
        "gpt-oss-120b", "h100", "serving.context=4k", placement=rules, gpu_memory=f"{gpu_gib} GiB"
    )

    assert plan.fits or gpu_gib < 8
    assert plan.memory["gpu:0"].capacity == gpu_gib << 30
    assert plan.memory["gpu:0"].total > (gpu_gib - 1.2) * 2**30
    for name, place in expected_places.items():
        assert plan.tensors[name].place == place
    for pool, memory in plan.memory.items():
        assert memory.weights == sum(tensor.bytes.get(pool, 0) for tensor in plan.tensors.values())


@pytest.mark.quick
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
