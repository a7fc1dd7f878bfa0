"""`import` and `export`."""

import re
import shlex
import shutil
import socket
import subprocess
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

import llmdeploy
from llmdeploy.arch.vision import QWEN
from llmdeploy.deploy.importing import import_command
from llmdeploy.deploy.kubernetes import manifests
from llmdeploy.deploy.records import folder_of, label_of
from llmdeploy.planner.planner import make_plan
from llmdeploy.spec.loading import load_recipe
from tests.kit import projectors
from tests.kit.editing import rewrite
from tests.kit.processes import environment, run, server


def imported(line):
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
        ("--dry-multiplier 0.0 --dry-base 2 --mirostat 0 --typical 1.0 --reasoning-budget -1", {}),
        ("-sys '' --no-cache-prompt", {"serving": {"prefix_cache": False}}),
        ("-ngl all -fa -b 4096 -ub 512 -fa on --jinja -c 0", {}),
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
    assert imported(f"llama-server -m m.gguf {flags}") == {"model": {"source": "m.gguf"}} | expected


def test_windows_paths_hub_names_and_llama_bench():
    line = r'C:\llama\llama-server.exe -m "D:\my models\a.gguf" ^ -mm D:\p.gguf --no-mmproj-offload'
    recipe = yaml.safe_load(import_command([line]))
    assert recipe["model"] == {"source": r"D:\my models\a.gguf", "projector": r"D:\p.gguf"}
    assert recipe["placement"][0]["to"] == "cpu"
    recipe = imported(
        "./llama-bench -hf a/b-GGUF:q4_k_m -ts 3/1 -dev CUDA0/CUDA1 -p 512,1024 -fa 1 -r 3"
    )
    assert (recipe["model"], recipe["quantization"], recipe["shares"]) == (
        {"source": "hf://a/b-GGUF"},
        {"weights": "Q4_K_M"},
        [3, 1],
    )


def test_the_imported_recipe_places_tensors_as_llama_cpp_would(model_file, tmp_path):
    done = run(
        "import",
        "--",
        "llama-server",
        "-m",
        model_file("gpt-oss-20b"),
        "-ncmoe",
        8,
        "-ngl",
        21,
        "-ub",
        64,
    )
    assert "# -ub: steps are compiled" in done.stdout
    (path := tmp_path / "r.yaml").write_text(done.stdout)
    tensors = llmdeploy.plan(path, ["profile=h100"]).tensors
    for part, first_on_gpu in (("attn_q", 4), ("ffn_up_exps", 8)):
        assert [tensors[f"blk.{i}.{part}.weight"].place for i in range(24)] == [
            "cpu"
        ] * first_on_gpu + ["gpu:0"] * (24 - first_on_gpu)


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
        said = import_command(
            shlex.split(f"HF_TOKEN=SECRET llama-server -m m.gguf --host 0.0.0.0 {flags}")
        )
        assert yaml.safe_load(said)["serving"]["api_key_env"] == "LLMDEPLOY_API_KEY"
    except llmdeploy.InputError as error:
        said = str(error)
    assert "SECRET" not in said


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--nonsense", "not known"),
        ("--lora a", "changes the model"),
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
        imported(f"llama-cli -m m.gguf {flags}")


def test_variables_that_guard_the_server_or_hide_the_gpus_are_carried():
    said = import_command(["LLAMA_API_KEY=SECRET CUDA_VISIBLE_DEVICES= llama-server -m m.gguf"])
    recipe = yaml.safe_load(said)
    assert (recipe["serving"], recipe["profile"]) == ({"api_key_env": "LLMDEPLOY_API_KEY"}, "cpu")
    assert "SECRET" not in said


def test_the_unit_verifies_and_its_server_reports_to_systemd(tiny, tmp_path):
    (recipe := tmp_path / 'my 100% $HOME "r".yaml').write_text(
        f'name: "a\\nExecStart=x"\nmodel: {{source: {tiny}}}\nserving: {{context: 64, parallel: 1}}'
    )
    text = run("export", "systemd", recipe, HF_HOME="/my $hub", HF_TOKEN="SECRET").stdout
    (unit := tmp_path / "a.service").write_text(text)
    assert '"HF_HOME=/my $hub"' in text and "SECRET" not in text
    assert (
        text.count("\nExecStart=") == 1
        and r"my 100%% $$HOME \x22r\x22.yaml" in text
        and "MemoryMax=" in text
    )
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(address := f"\0{tmp_path}"[:100])
        systemd.settimeout(60)
        with server(recipe, "--set", "name=a", env=environment(NOTIFY_SOCKET=f"@{address[1:]}")):
            assert [systemd.recv(99), systemd.recv(99)] == [b"READY=1", b"WATCHDOG=1"]
    checker = shutil.which("systemd-analyze") or pytest.skip("no systemd-analyze")
    verified = subprocess.run([checker, "verify", unit], capture_output=True, text=True)
    assert (verified.returncode, verified.stderr) == (0, "")


@pytest.mark.parametrize("hosts", [1, 2])
def test_the_manifests_are_valid_and_their_recipe_plans_the_same(model_file, tmp_path, hosts):
    settings = [f"model.source={model_file('deepseek-v3.1')}"]
    settings += ["profile.cluster={hosts: 2, coordinator: 'first:1234', bandwidth: 50 GB/s}"] * (
        hosts - 1
    )
    done = run(
        "export",
        "kubernetes",
        "deepseek-v3.1-8x-h200",
        *(w for s in settings for w in ("--set", s)),
    )
    items = {item["kind"]: item for item in yaml.safe_load_all(done.stdout)}
    for item in yaml.safe_load_all(done.stdout):
        kubernetes_validate.validate(item, kubernetes_validate.utils.latest_version(), strict=True)
    pods = items["StatefulSet" if hosts > 1 else "Deployment"]["spec"]
    (container,) = pods["template"]["spec"]["containers"]
    assert (pods["replicas"], container["resources"]["limits"]["nvidia.com/gpu"]) == (hosts, 8)
    (inner := tmp_path / "recipe.yaml").write_text(items["ConfigMap"]["data"]["recipe.yaml"])
    planned, again = llmdeploy.plan("deepseek-v3.1-8x-h200", settings), llmdeploy.plan(inner)
    assert (
        again.memory == planned.memory and again.serving.api_key_env == container["env"][3]["name"]
    )
    if hosts > 1:
        mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
        assert again.profile.cluster.mtls_key_file == f"{mounts['mtls']}/tls.key"
        assert items["NetworkPolicy"]["spec"]["ingress"][1] == {"ports": [{"port": 8080}]}


def test_a_pod_gets_the_models_files_and_nothing_beside_them(model_file, tiny, tmp_path):
    model = model_file("tiny-qwen35")
    home, blobs = tmp_path / "home", tmp_path / "blobs"
    for folder in (home, blobs):
        folder.mkdir()
    (home / "id_rsa").write_text("private")
    rewrite(model, home / "m.gguf", small_first_shard=True, split_max_tensors=999)
    for i, shard in enumerate(shards := sorted(home.glob("m-*.gguf"))):
        shard.rename(blobs / str(i))
        shard.symlink_to(f"../blobs/{i}")  # as in the Hugging Face cache
    projectors.write(projector := home / "mmproj.gguf", projectors.TINY[QWEN], 256)
    draft = shutil.copy(tiny, home / "small.gguf")

    def mounted(recipe):
        loaded = load_recipe(recipe)
        *_, deployment = yaml.safe_load_all(manifests(loaded, make_plan(loaded), "image"))
        pod = deployment["spec"]["template"]["spec"]
        places = {m["name"]: m["mountPath"] for m in pod["containers"][0]["volumeMounts"]}
        volumes = [volume for volume in pod["volumes"] if "hostPath" in volume]
        assert {volume["hostPath"]["type"] for volume in volumes} == {"File"}
        return {Path(places[v["name"]]): Path(v["hostPath"]["path"]) for v in volumes}

    assert mounted({"model": {"source": shards[0], "projector": projector}}) == {
        shards[0]: blobs / "0",
        shards[1]: blobs / "1",
        projector: projector,
    }
    drafting = {"speculative": {"type": "draft", "source": draft}}
    assert set(mounted({"model": {"source": tiny}, "serving": drafting})) == {tiny, draft}


def test_different_names_get_different_labels():
    names = ["a" * 36, "a" * 36 + "1", "a" * 200, "模型", "модель", "model", "7b", "model-7b"]
    names += ["q3.5", "q3-5", "Q3-5", "chat", "chat-peers"]
    labels = [label_of(name) for name in names]
    services = labels + [f"{label}-peers" for label in labels]
    assert len(set(services)) == 2 * len(names) and label_of("chat") == "chat"
    assert all(re.fullmatch(r"[a-z][a-z0-9-]{,50}[a-z0-9]", label) for label in labels)
    assert folder_of("my/model 1").name == "my-model-1-b1ef2349"  # where stored records are
