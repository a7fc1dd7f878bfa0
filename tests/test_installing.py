"""The package works away from its checkout, installed from a wheel or from a git URL."""

import os
import shutil
import subprocess
import sys

import openai
import pytest

from tests.kit.processes import ROOT, server

SHIPPED_FOLDERS = ("llmdeploy", "pallas_kernels", "recipes", "profiles")
SHIPPED_FILES = ("pyproject.toml", "README.md", ".gitignore")
PIP = [sys.executable, "-m", "pip"]
GIT = "git -c user.name=test -c user.email=test@example.com -c commit.gpgsign=false"


def check_call(*command, **options):
    subprocess.run(list(map(str, command)), check=True, capture_output=True, **options)


def build_wheel(source):
    check_call(*PIP, "wheel", "--no-deps", "-w", source.parent, source)
    (wheel,) = source.parent.glob("*.whl")
    return wheel


def commit_to_git(source):
    for arguments in (["init"], ["add", "."], ["commit", "-m", "test"]):
        check_call(*GIT.split(), *arguments, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("make_package", [build_wheel, commit_to_git], ids=["wheel", "git"])
def test_an_installed_copy_plans_and_serves(make_package, tmp_path, smollm2):
    source = tmp_path / "source"
    for name in SHIPPED_FOLDERS:
        shutil.copytree(ROOT / name, source / name)
    for name in SHIPPED_FILES:
        shutil.copy(ROOT / name, source / name)
    site = tmp_path / "site"
    check_call(*PIP, "install", "--no-deps", "--target", site, make_package(source))
    shutil.rmtree(source)

    command = [site / "bin" / "llmdeploy"]
    elsewhere = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    script = "import llmdeploy.storage as s; print(s.builtin_dir('profiles') / 'hosts')"
    profiles = subprocess.check_output([sys.executable, "-c", script], text=True, **elsewhere)
    assert profiles.startswith(str(site))
    check_call(*command, "plan", "smollm2-135m", "--set", "profile=h100", **elsewhere)
    arguments = ["smollm2-135m", "--set", "serving.parallel=1"]
    with server(*arguments, command=command, **elsewhere) as process:
        stream = openai.OpenAI(base_url=process.url, api_key="none").chat.completions.create(
            model="smollm2-135m",
            messages=[{"role": "user", "content": "What is the capital of France?"}],
            temperature=0,
            max_tokens=12,
            stream=True,
        )
        assert "Paris" in "".join(chunk.choices[0].delta.content for chunk in stream)
