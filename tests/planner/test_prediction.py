"""A prediction lists the figures behind it that are only assumed."""

import json

from tests.kit.processes import run


def test_a_probed_profile_leaves_nothing_assumed(tiny_recipe, tmp_path):
    profile = tmp_path / "mine.toml"
    profile.write_text(run("profile", "probe").stdout)
    plan = json.loads(run("plan", tiny_recipe, "--json", "--set", f"profile={profile}").stdout)
    assert plan["profile"]["name"] == "mine"
    assert plan["predicted"]["assumed"] == []
