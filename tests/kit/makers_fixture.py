"""The `made_model` fixture, which gives the models of `makers.py`."""

import os
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest


class MadeModel(NamedTuple):
    folder: Path
    resaved_folder: Path
    gguf: Path
    output: np.ndarray


@pytest.fixture(scope="session")
def made_model(tmp_path_factory):
    """Makes a model by name, once. MAKERS_FOLDER keeps the models from one run to the next."""
    python = os.environ.get("MAKERS_PYTHON") or pytest.skip("no MAKERS_PYTHON")
    llama_cpp = os.environ.get("LLAMA_CPP_SOURCE") or pytest.skip("no LLAMA_CPP_SOURCE")
    folder = Path(os.environ.get("MAKERS_FOLDER") or tmp_path_factory.mktemp("makers")).absolute()
    # Importing torch takes far longer than making a model, so one process makes them all.
    with subprocess.Popen(
        [python, "-m", "tests.kit.makers", llama_cpp, folder],
        cwd=Path(__file__).parents[2],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as maker:

        def make(name):
            output = folder / f"{name}.npy"
            if not output.exists():
                print(name, file=maker.stdin, flush=True)
                assert maker.stdout.readline() == f"{name}: made\n"
            return MadeModel(
                folder=folder / name,
                resaved_folder=folder / f"{name}.resaved",
                gguf=folder / f"{name}.gguf",
                output=np.load(output),
            )

        yield make
