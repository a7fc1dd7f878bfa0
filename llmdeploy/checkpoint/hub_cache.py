"""Reads the Hugging Face cache, which llama.cpp, `hf download` and transformers fill too."""

from pathlib import Path

lazy from huggingface_hub import constants


def is_weights_file(name: str) -> bool:
    return name.lower().endswith((".gguf", ".safetensors"))


def downloaded_files(repository: str, commit: str) -> list[str]:
    snapshot = _repository_folder(repository) / "snapshots" / commit
    files = (path for path in snapshot.rglob("*") if path.is_file())
    return sorted(path.relative_to(snapshot).as_posix() for path in files)


def has_downloaded_weights(repository: str, commit: str) -> bool:
    return any(is_weights_file(name) for name in downloaded_files(repository, commit))


def downloaded_commits(repository: str, revision: str) -> list[str]:
    """Returns the commits in the cache that `revision` may mean, the likeliest first."""
    folder = _repository_folder(repository)
    commit_by_ref = {
        path.relative_to(folder / "refs").as_posix(): path.read_text().strip()
        for path in folder.glob("refs/**/*")
        if path.is_file()
    }
    commits = [commit_by_ref.get(revision, revision)]
    if revision == "main":
        # Snapshots without a ref may be main too. A download by commit leaves no ref, and a ref
        # moves on as soon as any file of a later commit is fetched.
        snapshots = sorted(folder.glob("snapshots/*"), key=lambda path: -path.stat().st_mtime)
        commits += [path.name for path in snapshots if path.name not in commit_by_ref.values()]
    return commits


def _repository_folder(repository: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / f"models--{repository.replace('/', '--')}"
