"""A folder imports only from the rows below its own, and only some folders import JAX."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.quick

ROOT = Path(__file__).parents[1]
# docs/development.md explains these rows.
ROWS = [
    {"__main__"},
    {"cli"},
    {"deploy", "tune", "bench"},
    {"serve"},
    {"__init__"},
    {"llm"},
    {"engine"},
    {"runner"},
    {"planner", "quantize"},
    {"plans", "layers", "text"},
    {"images"},
    {"arch"},
    {"checkpoint", "ops"},
    {"spec"},
    {"errors", "progress", "storage", "credentials", "units"},
]
ROW_OF = {folder: number for number, row in enumerate(ROWS) for folder in row}
MAY_IMPORT_JAX = {"tune", "runner", "layers", "ops"}
PRIVATE_JAX = ("jax._src", "jax.interpreters", "jax.core", "jaxlib")
SOURCES = sorted((ROOT / "llmdeploy").rglob("*.py"))


def folder_of(path):
    return path.relative_to(ROOT / "llmdeploy").parts[0].removesuffix(".py")


def imports_of(path):
    """Every module or name that it imports, also lazily."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imported_folder(name):
    folder = name.partition(".")[2].partition(".")[0]
    return folder if folder in ROW_OF else "__init__"


def test_every_folder_has_a_row():
    assert {folder_of(path) for path in SOURCES} == set(ROW_OF)


def test_imports_go_only_downwards():
    def is_allowed(importer, imported):
        both_at_the_bottom = {importer, imported} <= ROWS[-1]
        return importer == imported or ROW_OF[imported] > ROW_OF[importer] or both_at_the_bottom

    violations = [
        f"{path.relative_to(ROOT)} imports {name}"
        for path in SOURCES
        for name in imports_of(path)
        if name.split(".")[0] == "llmdeploy"
        and not is_allowed(folder_of(path), imported_folder(name))
    ]
    assert not violations


def test_pallas_kernels_stands_alone():
    names = {name for path in (ROOT / "pallas_kernels").rglob("*.py") for name in imports_of(path)}
    assert not {name for name in names if name.split(".")[0] == "llmdeploy"}


def test_only_some_folders_import_jax():
    importers = {
        folder_of(path)
        for path in SOURCES
        if any(name.split(".")[0] == "jax" for name in imports_of(path))
    }
    assert importers == MAY_IMPORT_JAX


def test_the_other_folders_do_not_load_jax_indirectly():
    modules = [
        ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for path in SOURCES
        if folder_of(path) not in MAY_IMPORT_JAX | {"__main__"}
    ]
    script = (
        "import importlib, sys\n"
        "for name in sys.argv[1:]:\n"
        "    importlib.import_module(name)\n"
        "    assert 'jax' not in sys.modules, name\n"
    )
    subprocess.run([sys.executable, "-c", script, *modules], cwd=ROOT, check=True)


def test_private_jax_is_imported_in_one_module():
    users = {
        path.name
        for path in SOURCES
        if any(name.startswith(PRIVATE_JAX) for name in imports_of(path))
    }
    assert users == {"jax_private.py"}


def test_the_planner_and_the_loader_know_no_kind_of_block():
    """They ask `Block`. Only the step functions, which wire in MTP and vision, name any."""
    allowed = {"arch", "layers"}
    users = {
        path.name
        for path in SOURCES
        if folder_of(path) not in allowed
        and any(name.startswith("llmdeploy.arch.blocks") for name in imports_of(path))
    }
    assert users == {"step.py", "forward.py", "encoder_steps.py"}
