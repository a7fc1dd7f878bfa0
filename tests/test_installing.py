"""The package works away from its checkout, from a wheel and from a git URL."""

import os
import shutil
import subprocess
import sys

import openai
import pytest

from tests.kit.processes import ROOT, server

SHIPPED = ("llmdeploy", "pallas_kernels", "recipes", "profiles", "pyproject.toml", "README.md")


def call(*command, cwd=None):
    subprocess.run(list(map(str, command)), check=True, cwd=cwd, capture_output=True)


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_the_main_job_runs_from_an_installed_copy(route, tmp_path, smollm2):
    source, site, pip = tmp_path / "source", tmp_path / "site", [sys.executable, "-m", "pip"]
    source.mkdir()
    for name in SHIPPED:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    shutil.copy(ROOT / ".gitignore", source)
    if route == "wheel":
        call(*pip, "wheel", "--no-deps", "-w", tmp_path, source)
        (package,) = tmp_path.glob("*.whl")
    else:
        identity = [
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.com",
            "-c",
            "commit.gpgsign=false",
        ]
        for step in (["init"], ["add", "."], ["commit", "-m", "test"]):
            call("git", *identity, *step, cwd=source)
        package = f"git+{source.as_uri()}"
    call(*pip, "install", "--no-deps", "--target", site, package)
    shutil.rmtree(source)

    env, command = os.environ | {"PYTHONPATH": str(site)}, [site / "bin" / "llmdeploy"]
    show = "import llmdeploy.storage as s; print(s.builtin_dir('profiles') / 'hosts')"
    found = subprocess.check_output([sys.executable, "-c", show], cwd=tmp_path, env=env, text=True)
    assert found.startswith(str(site))
    subprocess.run(
        [*command, "plan", "smollm2-135m", "--set", "profile=h100"],
        cwd=tmp_path,
        env=env,
        check=True,
    )
    with server(
        "smollm2-135m", "--set", "serving.parallel=1", command=command, cwd=tmp_path, env=env
    ) as process:
        stream = openai.OpenAI(base_url=process.url, api_key="none").chat.completions.create(
            model="smollm2-135m",
            messages=[{"role": "user", "content": "What is the capital of France?"}],
            temperature=0,
            max_tokens=12,
            stream=True,
        )
        assert "Paris" in "".join(chunk.choices[0].delta.content for chunk in stream)
