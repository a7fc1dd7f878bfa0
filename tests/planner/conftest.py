import pytest

import llmdeploy


@pytest.fixture(scope="session")
def plan_for(model_file):
    """Plans a model of the kit on a profile, with `--set` settings and further recipe keys."""

    def plan(name, profile, *settings, **recipe_keys):
        recipe = {"model": {"source": model_file(name)}, "profile": profile}
        return llmdeploy.plan(recipe | recipe_keys, settings)

    return plan
