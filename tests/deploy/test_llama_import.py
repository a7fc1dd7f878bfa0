"""`llmdeploy import` turns a llama.cpp command line into a recipe."""

import shlex

import pytest
import yaml

import llmdeploy
from llmdeploy.deploy.llama_import import import_command
from tests.kit.processes import run

pytestmark = pytest.mark.quick


def imported_recipe(line):
    return yaml.safe_load(import_command(shlex.split(line)))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-c 8192 -np 4", {"serving": {"context": 2048, "parallel": 4}}),
        ("--ctx_size 8192", {"serving": {"context": 8192, "cache_tokens": 8192}}),
        ("-c 8192 -np 2 -kvu", {"serving": {"context": 8192, "parallel": 2, "cache_tokens": 8192}}),
        ("-c 8192 -np 2 -kvu -no-kvu", {"serving": {"context": 4096, "parallel": 2}}),
        ("-hf a/b", {"model": {"source": "hf://a/b/m.gguf"}}),
        ("-mm p.gguf --no-mmproj", {}),
        (
            "--lora a.gguf,b.gguf --lora-scaled C:/c.gguf:0.5",
            {
                "model": {
                    "source": "m.gguf",
                    "adapters": [
                        {"source": "a.gguf"},
                        {"source": "b.gguf"},
                        {"source": "C:/c.gguf", "scale": 0.5},
                    ],
                }
            },
        ),
        (
            "--rope-scaling yarn --rope-freq-scale 0.25 --yarn-orig-ctx 32768 --rope-freq-base 0",
            {
                "model": {
                    "source": "m.gguf",
                    "rope": {"scaling": "yarn", "factor": 4, "original_context": 32768},
                }
            },
        ),
        ("--embeddings -c 8192 -np 16", {}),
        ("--embeddings --pooling cls", {"model": {"source": "m.gguf", "pooling": "cls"}}),
        ("--rerank", {"model": {"source": "m.gguf", "pooling": "rank"}}),
        ("--dry-multiplier 0.0 --dry-base 2 --mirostat 0 --typical 1.0 --reasoning-budget -1", {}),
        ("-sys '' --no-cache-prompt", {"serving": {"prefix_cache": False}}),
        ("-ngl all -fa -b 4096 -ub 512 -fa on --jinja -c 0", {}),
        ("--cors-origins ''", {}),
        (
            "--cors-origins localhost,https://a.b,",
            {"serving": {"allowed_origins": ["https://a.b"]}},
        ),
        ("--n-gpu-layers 21", {"gpu_layers": 20}),
        ("-ngl 0 -t 6", {"profile": {"extends": "cpu", "host": {"cores": 6}}}),
        ("-ts 30,30 -sm layer", {"split": "layer", "shares": [30, 30]}),
        ("-dev CUDA2,CUDA0 -ts 3,1", {"split": "layer", "shares": [1, 0, 3]}),
        ("-sm none -mg 1", {"shares": [0, 1]}),
        ("-sm row", {"split": "tensor"}),
        ("-ctk q8_0 -ctv q4_0", {"quantization": {"kv_cache": "q8_0"}}),
        ("-ctk q8_0", {"quantization": {"kv_cache": "f16"}}),
        (
            r"-ot 'blk\.\d{1,2}\.ffn_up=CUDA1,exps=CPU'",
            {
                "placement": [
                    {"regex": r"blk\.\d{1,2}\.ffn_up", "to": "gpu:1"},
                    {"regex": "exps", "to": "cpu"},
                ]
            },
        ),
        (
            "--temp 0.6 --top-k -1 --port 9",
            {"serving": {"port": 9, "sampling": {"temperature": 0.6, "top_k": 0}}},
        ),
        (
            "--spec-type draft-mtp --spec-draft-n-max 2 --spec-draft-p-min 0.5",
            {"serving": {"speculative": {"type": "mtp", "max_tokens": 2}}},
        ),
        (
            "-md d.gguf --draft-max 8 -ngld 99",
            {"serving": {"speculative": {"type": "draft", "source": "d.gguf", "max_tokens": 8}}},
        ),
    ],
)
def test_flags_mean_what_they_do_in_llama_cpp(flags, expected):
    assert (
        imported_recipe(f"llama-server -m m.gguf {flags}")
        == {"model": {"source": "m.gguf"}} | expected
    )


def test_windows_paths_hub_names_and_llama_bench():
    line = r'C:\llama\llama-server.exe -m "D:\my models\a.gguf" ^ -mm D:\p.gguf --no-mmproj-offload'
    recipe = yaml.safe_load(import_command([line]))
    assert recipe["model"] == {"source": r"D:\my models\a.gguf", "projector": r"D:\p.gguf"}
    assert recipe["placement"][0]["to"] == "cpu"
    recipe = imported_recipe(
        "./llama-bench -hf a/b-GGUF:q4_k_m -ts 3/1 -dev CUDA0/CUDA1 -p 512,1024 -fa 1 -r 3"
    )
    assert recipe["model"] == {"source": "hf://a/b-GGUF"}
    assert recipe["quantization"] == {"weights": "Q4_K_M"}
    assert recipe["shares"] == [3, 1]


def test_the_imported_recipe_places_tensors_as_llama_cpp_would(model_file, tmp_path):
    model = model_file("gpt-oss-20b")
    result = run("import", "--", "llama-server", "-m", model, "-ncmoe", 8, "-ngl", 21, "-ub", 64)
    assert "# -ub: steps are compiled" in result.stdout
    path = tmp_path / "r.yaml"
    path.write_text(result.stdout)
    tensors = llmdeploy.plan(path, ["profile=h100"]).tensors
    for part, first_on_gpu in (("attn_q", 4), ("ffn_up_exps", 8)):
        places = [tensors[f"blk.{layer}.{part}.weight"].place for layer in range(24)]
        assert places == ["cpu"] * first_on_gpu + ["gpu:0"] * (24 - first_on_gpu)


@pytest.mark.parametrize(
    "flags",
    [
        "--api-key SECRET",
        "--api-key=SECRET",
        "-hft SECRET",
        "--api-kye SECRET",
        "--api-key a SECRET",
        "'--api-key SECRET'",
    ],
)
def test_a_secret_is_never_written(flags):
    try:
        output = import_command(
            shlex.split(f"HF_TOKEN=SECRET llama-server -m m.gguf --host 0.0.0.0 {flags}")
        )
        assert yaml.safe_load(output)["serving"]["api_key_env"] == "LLMDEPLOY_API_KEY"
    except llmdeploy.InputError as error:
        output = str(error)
    assert "SECRET" not in output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--nonsense", "not known"),
        ("--control-vector a", "changes the model"),
        ("--lora-scaled a.gguf", "takes FILE:SCALE"),
        ("--chat-template-file t.jinja --grammar-file g", "(?s)template-file.*grammar-file"),
        ("--dry-multiplier 0.8", "--dry-multiplier cannot"),
        ("--reasoning-budget 0", "--reasoning-budget cannot"),
        ("--samplers 'temperature;top_k'", "--samplers cannot"),
        ("--host /run/llama.sock", "TCP"),
        ("-c many", "-c needs a number"),
        ("-c", "needs a value"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_an_error(flags, message):
    with pytest.raises(llmdeploy.InputError, match=message):
        imported_recipe(f"llama-cli -m m.gguf {flags}")


def test_variables_that_guard_the_server_or_hide_the_gpus_are_imported():
    output = import_command(["LLAMA_API_KEY=SECRET CUDA_VISIBLE_DEVICES= llama-server -m m.gguf"])
    recipe = yaml.safe_load(output)
    assert (recipe["serving"], recipe["profile"]) == ({"api_key_env": "LLMDEPLOY_API_KEY"}, "cpu")
    assert "SECRET" not in output
