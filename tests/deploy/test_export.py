"""`export systemd` and `export kubernetes`."""

import shutil
import socket
import subprocess
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

import llmdeploy
from llmdeploy.deploy.kubernetes import render_manifests
from llmdeploy.deploy.systemd import render_unit, settings_for_unit
from llmdeploy.planner.planner import make_plan
from llmdeploy.spec.loading import load_recipe
from tests.kit import projectors
from tests.kit.editing import rewrite
from tests.kit.processes import environment, run, server, settings
from tests.kit.projectors import QWEN


def test_the_unit_verifies_and_its_server_reports_to_systemd(tiny, tmp_path):
    recipe = tmp_path / 'my 100% $HOME "r".yaml'
    recipe.write_text(
        f'name: "a\\nExecStart=x"\nmodel: {{source: {tiny}}}\nserving: {{context: 64, parallel: 1}}'
    )
    text = run("export", "systemd", recipe, HF_HOME="/my $hub", HF_TOKEN="SECRET").stdout
    assert '"HF_HOME=/my $hub"' in text and "SECRET" not in text
    assert text.count("\nExecStart=") == 1
    assert r"my 100%% $$HOME \x22r\x22.yaml" in text and "MemoryMax=" in text

    socket_name = str(tmp_path)[:99]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as fake_systemd:
        fake_systemd.bind(f"\0{socket_name}")
        fake_systemd.settimeout(60)
        with server(recipe, "--set", "name=a", env=environment(NOTIFY_SOCKET=f"@{socket_name}")):
            assert [fake_systemd.recv(99), fake_systemd.recv(99)] == [b"READY=1", b"WATCHDOG=1"]

    systemd_analyze = shutil.which("systemd-analyze") or pytest.skip("no systemd-analyze")
    unit = tmp_path / "a.service"
    unit.write_text(text)
    result = subprocess.run([systemd_analyze, "verify", unit], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.quick
def test_a_unit_pins_the_context_that_was_planned(tiny_recipe):
    plan = llmdeploy.plan(tiny_recipe)
    assert settings_for_unit(plan, ["name=a"]) == ["name=a", "serving.context=512"]
    assert "-m llmdeploy apply r.yaml\n" in render_unit(plan, ["r.yaml"], rank=0)


@pytest.mark.parametrize("num_hosts", [1, 2])
def test_the_manifests_are_valid_and_their_recipe_plans_the_same(model_file, tmp_path, num_hosts):
    name = "deepseek-v3.1-8x-h200"
    overrides = [f"model.source={model_file('deepseek-v3.1')}"]
    if num_hosts == 2:
        overrides += ["profile.cluster={hosts: 2, coordinator: 'first:1234', bandwidth: 50 GB/s}"]
    result = run("export", "kubernetes", name, *settings(*overrides))
    resources = list(yaml.safe_load_all(result.stdout))
    for resource in resources:
        version = kubernetes_validate.utils.latest_version()
        kubernetes_validate.validate(resource, version, strict=True)
    by_kind = {resource["kind"]: resource for resource in resources}
    workload = by_kind["StatefulSet" if num_hosts > 1 else "Deployment"]["spec"]
    (container,) = workload["template"]["spec"]["containers"]
    assert workload["replicas"] == num_hosts
    assert container["resources"]["limits"]["nvidia.com/gpu"] == 8

    pod_recipe = tmp_path / "recipe.yaml"
    pod_recipe.write_text(by_kind["ConfigMap"]["data"]["recipe.yaml"])
    pod_plan = llmdeploy.plan(pod_recipe)
    assert pod_plan.memory == llmdeploy.plan(name, overrides).memory
    assert pod_plan.serving.api_key_env == container["env"][3]["name"]
    if num_hosts > 1:
        mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
        assert pod_plan.profile.cluster.mtls_key_file == f"{mounts['mtls']}/tls.key"
        assert by_kind["NetworkPolicy"]["spec"]["ingress"][1] == {"ports": [{"port": 8080}]}


def mounted_host_files(recipe):
    """Maps each path in the container to the node's file that is mounted there."""
    loaded = load_recipe(recipe)
    *_, deployment = yaml.safe_load_all(render_manifests(loaded, make_plan(loaded), "image"))
    pod = deployment["spec"]["template"]["spec"]
    mounts = {mount["name"]: mount["mountPath"] for mount in pod["containers"][0]["volumeMounts"]}
    volumes = [volume for volume in pod["volumes"] if "hostPath" in volume]
    assert {volume["hostPath"]["type"] for volume in volumes} == {"File"}
    return {Path(mounts[volume["name"]]): Path(volume["hostPath"]["path"]) for volume in volumes}


@pytest.mark.quick
def test_a_pod_gets_the_models_files_and_nothing_beside_them(model_file, tiny, tmp_path):
    home, blobs = tmp_path / "home", tmp_path / "blobs"
    home.mkdir()
    blobs.mkdir()
    (home / "id_rsa").write_text("private")
    model = model_file("tiny-qwen35")
    rewrite(model, home / "m.gguf", small_first_shard=True, split_max_tensors=999)
    shards = sorted(home.glob("m-*.gguf"))
    for index, shard in enumerate(shards):  # They become links, as in the Hugging Face cache.
        shard.rename(blobs / str(index))
        shard.symlink_to(f"../blobs/{index}")
    projector = home / "mmproj.gguf"
    projectors.write(projector, projectors.TINY[QWEN], 256)
    assert mounted_host_files({"model": {"source": shards[0], "projector": projector}}) == {
        shards[0]: blobs / "0",
        shards[1]: blobs / "1",
        projector: projector,
    }

    draft = shutil.copy(tiny, home / "small.gguf")
    serving = {"speculative": {"type": "draft", "source": draft}}
    assert set(mounted_host_files({"model": {"source": tiny}, "serving": serving})) == {tiny, draft}
