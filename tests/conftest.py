import functools
import os
import re
import shutil
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
from huggingface_hub import constants
from hypothesis import settings

import llmdeploy
from llmdeploy.planner import kernel_choice
from tests.kit import make_gguf, processes, projectors
from tests.kit.makers_fixture import made_model  # noqa: F401

SERVING = ["serving.context=2k", "serving.cache_tokens=4k"]

if not os.environ.get("LLMDEPLOY_TEST_GPU"):
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["JAX_NUM_CPU_DEVICES"] = "5"  # the CPU, and four emulated GPUs
# Some tests download through other libraries, whose HTTP client overflows on a huge timeout.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 3600)
# The reference kernels are slow to compile, and do the same at every size of step.
kernel_choice._STEP_TOKENS["xla"] = (4, 256)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    lines = Path(__file__).with_name("slow.txt").read_text().splitlines()
    slow = re.compile("|".join(line for line in lines if line and not line.startswith("#")))
    for item in items:
        if slow.search(item.nodeid):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["LLMDEPLOY_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["LLMDEPLOY_STATE"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture
def unchecked_kernels(monkeypatch):
    """Skips a first start's check of the GPU kernels, which has its own tests."""
    monkeypatch.setattr("llmdeploy.runner.startup._kernel_check", lambda *_, **__: nullcontext())


@pytest.fixture(scope="session")
def model_file(tmp_path_factory):
    """Makes a fixture of the kit by name, once."""

    @functools.cache
    def make(name, layers=None):
        path = tmp_path_factory.mktemp("models") / f"{name}.gguf"
        make_gguf.write(name, path, layers=layers)
        return path

    return make


@pytest.fixture(scope="session")
def projector_file(tmp_path_factory):
    """Makes the tiny projector of a kind, once."""

    @functools.cache
    def make(kind):
        path = tmp_path_factory.mktemp("projectors") / f"{kind}.gguf"
        return projectors.write(path, projectors.TINY[kind], output_size=256)

    return make


@pytest.fixture(scope="session")
def tiny(model_file):
    return model_file("tiny-llama")


@pytest.fixture(scope="session")
def tiny_recipe(tiny):
    path = tiny.with_name("tiny.yaml")
    path.write_text(f"model:\n  source: {tiny.name}\nserving:\n  context: 512\n  parallel: 4\n")
    return path


@pytest.fixture(scope="session")
def smollm2():
    """The 135M model from the hub, quantized to Q8_0."""
    with llmdeploy.load("smollm2-135m", ["serving.context=2k", "serving.parallel=1"]) as llm:
        yield llm


@pytest.fixture(scope="session")
def running(smollm2):
    """A real server process with that model."""
    with processes.server("smollm2-135m", *processes.settings(*SERVING)) as process:
        yield process


@pytest.fixture(scope="session")
def client(running):
    import openai

    return openai.OpenAI(base_url=running.url, api_key="none", max_retries=0, timeout=120)


@pytest.fixture(scope="session")
def llama_cpp():
    """Finds one of llama.cpp's programs, or skips the test."""

    def find(name):
        return shutil.which(name, path=os.environ.get("LLAMA_CPP_BIN")) or pytest.skip(f"no {name}")

    return find


@pytest.fixture(scope="session")
def public_data():
    """Vocabularies and chat templates that are not ours to ship."""
    folder = Path(
        os.environ.get("LLMDEPLOY_TEST_DATA") or Path(__file__).parents[2] / "shared/data"
    )
    return folder if folder.is_dir() else pytest.skip("no public test data")


@pytest.fixture
def mosaic():
    """Makes the operations for an architecture, with `settings` over every default tile.

    They run in the emulator, or with LLMDEPLOY_TEST_GPU=1 on this machine's card. There it skips
    what that cannot run.
    """
    import jax

    from pallas_kernels.mosaic.emulator import Emulated
    from pallas_kernels.mosaic.ops import MosaicOps

    def make(architecture="sm_86", processors=2, **settings):
        class Adjusted(MosaicOps):
            def tile(self, key):
                return replace(super().tile(key), **settings)

        kind = Adjusted if settings else MosaicOps
        if not os.environ.get("LLMDEPLOY_TEST_GPU"):
            return kind(architecture, processors, threads=Emulated())
        if architecture == "sm_90" and jax.devices("cuda")[0].compute_capability != "9.0":
            pytest.skip("needs a Hopper card")
        return kind(architecture, processors)

    return make
