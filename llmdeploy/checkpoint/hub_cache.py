"""Reads the Hugging Face cache, which llama.cpp, `hf download` and transformers fill too."""

from __future__ import annotations

from pathlib import Path

WEIGHT_SUFFIXES = (".gguf", ".safetensors")


def downloaded_files(repository: str, commit: str) -> list[str]:
    snapshot = _folder(repository) / "snapshots" / commit
    files = (path for path in snapshot.rglob("*") if path.is_file())
    return sorted(path.relative_to(snapshot).as_posix() for path in files)


def has_weights(repository: str, commit: str) -> bool:
    names = downloaded_files(repository, commit)
    return any(name.lower().endswith(WEIGHT_SUFFIXES) for name in names)


def downloaded_commits(repository: str, revision: str) -> list[str]:
    """The commits that `revision` may mean, the likeliest first."""
    folder = _folder(repository)
    refs = {
        path.relative_to(folder / "refs").as_posix(): path.read_text().strip()
        for path in folder.glob("refs/**/*")
        if path.is_file()
    }
    commits = [refs.get(revision, revision)]
    if revision == "main":
        # A download by commit leaves no ref, and a ref moves on as soon as any file is fetched.
        snapshots = sorted(folder.glob("snapshots/*"), key=lambda path: -path.stat().st_mtime)
        commits += [path.name for path in snapshots if path.name not in refs.values()]
    return commits


def _folder(repository: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE) / f"models--{repository.replace('/', '--')}"
