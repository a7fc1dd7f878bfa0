"""Profiles that a recipe takes from a git repository."""

import subprocess
from typing import NamedTuple

import pytest

import llmdeploy


class Resolved(NamedTuple):
    gpu_gib: int
    commit: str
    num_notices: int = 0


def git(repository, *arguments):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *arguments]
    return subprocess.check_output(command, cwd=repository, text=True).strip()


def test_a_profile_in_git_follows_its_branch_and_works_offline(tiny, tmp_path):
    repository = tmp_path / "lab"
    (repository / "cards").mkdir(parents=True)
    (repository / "base.toml").write_text('extends = "h100"\n')
    git(repository, "init", "-qb", "main")

    def commit_profile(gpu_gib, extends="../base.toml"):
        profile = f'extends = "{extends}"\n[gpus.0]\nmemory = "{gpu_gib} GiB"\n'
        (repository / "cards/a.toml").write_text(profile)
        git(repository, "add", ".")
        git(repository, "commit", "-qm", "profile")
        return git(repository, "rev-parse", "HEAD")

    def resolve(revision):
        address = f"git+file://{repository}@{revision}#cards/a.toml"
        plan = llmdeploy.plan({"model": {"source": tiny}, "profile": address})
        return Resolved(
            gpu_gib=int(plan.profile.gpu.memory.value) >> 30,
            commit=plan.profile_commits[address],
            num_notices=len(plan.notices),
        )

    first = commit_profile(gpu_gib=10)
    assert resolve("main") == Resolved(10, first)
    second = commit_profile(gpu_gib=20)
    assert resolve("main") == Resolved(20, second)
    assert resolve(first[:10]) == Resolved(10, first)
    with pytest.raises(llmdeploy.InputError, match="no branch, tag or commit 'other'"):
        resolve("other")

    escaping = commit_profile(gpu_gib=30, extends="../../../outside.toml")
    with pytest.raises(llmdeploy.InputError, match="its own repository"):
        resolve(escaping)
    git(repository, "reset", "-q", "--hard", second)
    resolve("main")

    # Without the repository, a branch is taken from the cache with a notice. A commit needs none.
    repository.rename(tmp_path / "gone")
    assert resolve("main") == Resolved(20, second, num_notices=1)
    assert resolve(first) == Resolved(10, first)
