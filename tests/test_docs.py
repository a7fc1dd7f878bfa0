"""The docs' links, paths and examples are those of this tree."""

import re
from pathlib import Path

import pytest

import llmdeploy
from tests.kit import processes
from tests.test_layers import ROWS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.quick
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_source_files_exist(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), f"{target}#{anchor}"
    folders = ("llmdeploy", "pallas_kernels", "tests", "benchmarks")
    sources = [f"/{p.relative_to(ROOT)}" for name in folders for p in (ROOT / name).rglob("*.py")]
    for named in re.findall(r"[\w/]+\.py\b", text):
        assert any(source.endswith(f"/{named}") for source in sources), named


@pytest.mark.quick
def test_the_table_of_layers_is_the_one_that_is_enforced():
    section = (ROOT / "docs/development.md").read_text().split("## ")[1]
    rows = [set(re.findall(r"\w+", cell)) for cell in re.findall(r"^\| (`.*?) \|", section, re.M)]
    assert rows == [row for row in ROWS if all((ROOT / "llmdeploy" / x).is_dir() for x in row)]


@pytest.mark.quick
def test_the_example_architecture_is_the_real_one():
    (example,) = code_blocks("docs/extending.md", "python")
    assert example in (ROOT / "llmdeploy/arch/models/qwen2.py").read_text()


def test_the_readme_shows_what_plan_prints():
    (shown,) = code_blocks("README.md", "text")
    printed = processes.run("plan", "smollm2", "--set", "profile=rtx-4090").stdout
    assert [line.rstrip() for line in printed.splitlines()] == shown.splitlines()


def test_the_first_gpu_recipe_plans_as_its_page_says(tmp_path):
    (tmp_path / "assistant.yaml").write_text(code_blocks("docs/first-gpu.md", "yaml")[0])
    plan = llmdeploy.plan(tmp_path / "assistant.yaml")
    gpu = plan.memory["gpu:0"]
    assert (plan.fits, plan.kernels.family, plan.sites) == (True, "pallas", ["gpu:0"])
    assert gpu.cache > gpu.weights
