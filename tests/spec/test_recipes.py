"""Loading recipes and profiles: their syntax, `extends`, `--set`, and error messages."""

import re
from pathlib import Path

import jsonschema
import pytest
import tomli_w
import yaml
from hypothesis import given
from hypothesis import strategies as st

from llmdeploy import InputError
from llmdeploy.spec.loading import builtin_names, load_profile, load_recipe
from llmdeploy.spec.recipe import json_schema
from llmdeploy.storage import builtin_dir

pytestmark = pytest.mark.quick
MODEL = "model:\n  source: hf://a/b\n"
CLEAN = (
    MODEL
    + "name: café\nprofile: rtx-4090\nquantization:\n  weights: Q8_0\nserving:\n  context: 32768\n"
)
# With its aliases expanded, this has 9 ** 9 values.
ALIAS_BOMB = "a: &a [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"{new}: &{new} [{', '.join([f'*{old}'] * 9)}]\n"
    for old, new in zip("abcdefgh", "bcdefghi", strict=True)
)


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text, encoding="utf-8"):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_encodings_line_endings_and_letter_case_do_not_matter(encoding, newline):
    typed = CLEAN.replace("rtx-4090", "RTX-4090").replace("Q8_0", "q8_0").replace("32768", "32K")
    typed += "  port: ~\n  mode: Server\nsplit: auto\n"
    loaded = load_recipe(write("a.yaml", typed.replace("\n", newline), encoding))
    clean = load_recipe(write("b.yaml", CLEAN))
    assert loaded.profile == clean.profile
    without_profile = {"exclude": {"profile"}}
    assert loaded.recipe.model_dump(**without_profile) == clean.recipe.model_dump(**without_profile)
    assert (loaded.recipe.serving.context, loaded.recipe.name) == (32768, "café")
    profile = 'extends = "RTX-4090"\n[gpus.0]\nmemory = "24 gib"\n'.replace("\n", newline)
    resolved = load_profile(str(write("p.toml", profile, encoding)))
    assert resolved.profile.gpu.memory.value == 24 * 2**30


def test_yaml_booleans_and_octal_numbers_stay_text():
    recipe = load_recipe(write("r.yaml", MODEL + "  revision: 0123456\nname: no\n")).recipe
    assert (recipe.name, recipe.model.revision) == ("no", "0123456")


def test_extends_merges_maps_and_resolves_paths_where_they_are_written(monkeypatch, tmp_path):
    write("base/m.gguf", "")
    write("base/card.toml", 'extends = "h100"\n')
    write(
        "base/base.yaml",
        "model: {source: m.gguf}\nprofile: card.toml\nserving: {port: 1, parallel: 2}\n",
    )
    write("mine/top.yaml", "extends: ../base/base.yaml\nserving: {port: 3}\n")
    loaded = load_recipe("mine/top.yaml", ["serving.context=4k", "profile.gpus.0.memory=10 GB"])
    serving = loaded.recipe.serving
    assert loaded.recipe.name == "top"
    assert (serving.port, serving.parallel, serving.context) == (3, 2, 4096)
    assert Path(loaded.recipe.model.source).samefile("base/m.gguf")
    assert (loaded.profile.gpu.name, loaded.profile.gpu.memory.value) == ("H100", 1e10)
    monkeypatch.setenv("HOME", str(tmp_path / "base"))
    again = load_recipe(
        "mine/top.yaml", ["model.source=~/m.gguf", "serving.parallel=~", "profile=cpu"]
    )
    assert Path(again.recipe.model.source).samefile("base/m.gguf")
    assert (again.recipe.serving.parallel, again.profile.gpu) == (None, None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            MODEL + "serving:\n  contxt: 4k\n",
            "r.yaml:4: serving.contxt: unknown key; did you mean 'context'?",
        ),
        (MODEL + "port: 1\n", "r.yaml:3: port: unknown key; did you mean 'serving.port'?"),
        ("model:\n  sorce: x\n", "r.yaml:2: model.sorce: unknown key; did you mean 'source'?"),
        (
            MODEL + "serving:\n  mode: sever\n",
            "r.yaml:4: serving.mode: 'sever' is not valid; did you mean 'server'?",
        ),
        (MODEL + "profile: rtx4090\n", "did you mean 'rtx-4090'?"),
        (
            MODEL + "profile:\n  host:\n    core: 1\n",
            "r.yaml:5: host.core: unknown key; did you mean 'cores'?",
        ),
        (MODEL + "serving:\n  port: 70000\n", "r.yaml:4: serving.port: input should be less than"),
        (
            MODEL + "serving:\n  context: 1.5\n",
            "r.yaml:4: serving.context: '1.5' is not a number of tokens",
        ),
        (MODEL + "serving: {host: 0.0.0.0}\n", "set api_key_env"),
        (MODEL + "name: a\nname: b\n", "r.yaml:4: name: repeated key, first given on line 3"),
        (
            MODEL + "extends: r.yaml\n",
            "r.yaml:3: extends: these files form a cycle: r.yaml -> r.yaml",
        ),
        ("model:\n  source: gone.gguf\n", "r.yaml:2: model.source: "),
        ("model:\n\tsource: x\n", "use spaces, not tabs"),
        ("name: !!python/object/apply:os.getcwd []\n", "r.yaml:1: the tag python/object"),
        ("name:\xa0x\n" + MODEL, "line 1 has a no-break space"),
        ("name: x\n", "r.yaml:1: model: this key is required"),
        ("", "r.yaml:1: expected keys and values"),
        (ALIAS_BOMB, "passes the limit of 20000 values"),
        ("a: &a [*a]\n", "passes the limit"),
        ("a: " + "[" * 5000, "limit of 32 levels"),
        (MODEL + "placement: [{to: host}]\n", "r.yaml:3: placement.0: a rule needs match"),
        (MODEL + "split: tensor\nshares: [1, 2]\n", "tensor is always even"),
    ],
    ids=lambda value: value[-30:],
)
def test_errors_name_the_place_and_the_cause(text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_recipe(write("r.yaml", text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            'extends = "h100"\n\n[gpus.0]\nbandwith = "1 GB/s"\n',
            "p.toml:4: gpus.0.bandwith: unknown key; did you mean 'bandwidth'?",
        ),
        (
            'extends = "h100"\n[host]\nmemory = 64\n',
            "p.toml:3: host.memory: '64' should look like '24 GiB'",
        ),
        ('extends = "p.toml"\n', "cycle"),
        ("", "p.toml:1: host: this key is required"),
        ('name = "a"\nname = "b"\n', "p.toml:2: not valid TOML"),
    ],
)
def test_profile_errors_name_the_place_and_the_cause(text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_profile(str(write("p.toml", text)))


def test_a_bad_setting_is_blamed_on_the_setting():
    with pytest.raises(InputError, match="--set: serving.prot: unknown key; did you mean 'port'"):
        load_recipe("smollm2", ["serving.prot=1"])


@given(
    st.lists(
        st.sampled_from([*CLEAN.split(" "), *"[]{}:,&*!|>'\"#~-?\n\t\0", "extends: ", "<<: "]),
        max_size=25,
    )
)
def test_any_text_loads_or_is_refused_cleanly(tmp_path_factory, words):
    path = write(tmp_path_factory.getbasetemp() / "fuzz.yaml", " ".join(words))
    try:
        assert load_recipe(path).recipe.model.source
    except InputError as error:
        assert "fuzz.yaml" in str(error)


@pytest.mark.parametrize("name", builtin_names("profiles"))
def test_a_built_in_profile_reads_back_from_its_own_text(name):
    profile = load_profile(name).profile
    assert profile.name == name
    path = write("shown.toml", tomli_w.dumps(profile.as_data()))
    assert load_profile(str(path)).profile == profile


def test_built_in_recipes_are_found_by_name():
    for name in builtin_names("recipes"):
        assert load_recipe(name.upper()).recipe == load_recipe(f"recipes/{name}.yaml").recipe


def test_the_schema_accepts_the_shipped_recipes_and_no_misspelt_key():
    schema = json_schema()
    for path in builtin_dir("recipes").iterdir():
        jsonschema.validate(yaml.safe_load(path.read_text()), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"placment": []}, schema)
    assert "q8_0" in schema["$defs"]["Quantization"]["properties"]["kv_cache"]["enum"]
