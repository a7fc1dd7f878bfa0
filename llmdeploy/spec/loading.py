"""Finds recipes and profiles, follows `extends`, applies `--set`, and validates."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from llmdeploy.errors import InputError, suggest
from llmdeploy.spec import machine
from llmdeploy.spec.document import Document, Origin, Whole, keys_of
from llmdeploy.spec.profile import MTLS_FILES, Profile
from llmdeploy.spec.recipe import Recipe
from llmdeploy.spec.shared_profiles import SharedProfiles
from llmdeploy.spec.syntax import MAX_DEPTH, parse_yaml, read_toml, read_yaml
from llmdeploy.storage import builtin_dir

RecipeLike = str | os.PathLike[str] | Mapping[str, Any]
Resolved = tuple[Profile, tuple[str, ...], dict[str, str]]
_PROBED = ("auto", "cpu")


@dataclass(frozen=True)
class Loaded:
    recipe: Recipe
    profile: Profile
    notices: tuple[str, ...]
    commits: dict[str, str]  # of the profiles that came from git
    document: Document
    origin: str = ""  # the file's absolute path, or a built-in recipe's name
    default_name: bool = False  # neither the file nor --set states a name


def load_recipe(given: RecipeLike, settings: Sequence[str] = ()) -> Loaded:
    origin, default_name = "", False
    if isinstance(given, Mapping):
        data = json.loads(json.dumps(dict(given), default=os.fspath))
        document, chain = _with_profile_map(Document.at(_here("recipe"), data)), []
    else:
        path = _locate_recipe(os.fspath(given), _here("recipe"))
        document, chain = _read_recipe(path), [path.resolve()]
        built_in = path.absolute().parent == builtin_dir("recipes")
        origin = path.stem if built_in else os.path.abspath(path)
        default_name = not document.data.get("name")
        # A name is never inherited: two recipes would serve under one.
        name = document.data.get("name") or path.stem
        document = Document(document.data | {"name": name}, document.origins)
    document = document.extended(_locate_recipe, _read_recipe, tuple(chain))
    for setting in settings:
        override = _parse_setting(setting)
        default_name = default_name and "name" not in override.data
        document = override.over(document)
    for key in (("model", "source"), ("model", "projector"), ("serving", "speculative", "source")):
        document = _with_absolute_path(document, key)
    recipe = document.validated(Recipe)
    if "profile" in document.data:
        resolved = _resolve_profile(document.part("profile"))
    else:
        resolved = load_profile("auto")
    return Loaded(recipe, *resolved, document, origin, default_name)


def load_profile(name: str) -> Resolved:
    """The profile, anything that the user should be told about it, and its commits."""
    return _resolve_profile(Document.at(_here("profile"), {"extends": name}))


def builtin_names(kind: str) -> list[str]:
    stems = sorted(path.stem for path in builtin_dir(kind).iterdir() if path.is_file())
    return [*_PROBED, *stems] if kind == "profiles" else stems


def _here(label: str) -> Origin:
    return Origin(label, Path.cwd())


def _locate_recipe(name: str, origin: Origin) -> Path:
    if (path := origin.path(name)).exists() and not path.is_dir():
        return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    stem = name.lower().removeprefix("recipes/").removesuffix(".yaml")
    names = builtin_names("recipes")
    if stem in names:
        return builtin_dir("recipes") / f"{stem}.yaml"
    raise InputError(f"{name} is neither a file nor a built-in recipe; {suggest(stem, names)}")


def _read_recipe(path: Path) -> Document:
    return _with_profile_map(read_yaml(path))


def _with_profile_map(document: Document) -> Document:
    """`profile: NAME` is short for a map that extends it, and drops any inherited overrides."""
    profile = document.data.get("profile")
    if profile is None or isinstance(profile, dict):
        return document
    origins = document.origins | {("profile", "extends"): document.origin(("profile",))}
    return Document(document.data | {"profile": Whole(extends=profile)}, origins)


def _parse_setting(setting: str) -> Document:
    key, equals, text = setting.partition("=")
    if not equals or not key.strip():
        raise InputError(f"--set {setting}: expected KEY=VALUE, such as serving.port=9000")
    # Only lists and maps are YAML, so that a name or a path needs no second layer of quotes.
    value = text.strip()
    if value.startswith(("[", "{", '"', "'")) or value in ("", "~", "null"):
        value = parse_yaml(value, f"--set {key}")[0]
    if key.count(".") > MAX_DEPTH:
        raise InputError(f"--set: a key has at most {MAX_DEPTH} parts")
    data = _nested(key.strip().split("."), value)
    if "extends" in data:
        raise InputError("--set cannot change extends; name that recipe instead")
    return _with_profile_map(Document(data, {key: _here("--set") for key in keys_of(data) if key}))


def _with_absolute_path(document: Document, key: tuple[str, ...]) -> Document:
    source: Any = document.data
    for name in key:
        source = source.get(name) if isinstance(source, dict) else None
    if not isinstance(source, str) or not source or source.startswith("hf://"):
        return document
    if (
        key[-1] == "projector"
        and "/" not in source
        and str(document.data["model"].get("source")).startswith("hf://")
    ):
        return document  # a file of the model's own repository
    path = document.origin(key).path(source)
    if not os.path.exists(path):
        hint = "; a hub repository is written hf://owner/name" if not Path(source).suffix else ""
        raise document.error(key, f"{path} does not exist{hint}")
    return Document(_nested(key, os.path.normpath(path)), {}).over(document)


def _nested(key: Sequence[str], value: Any) -> Any:
    return {key[0]: _nested(key[1:], value)} if key else value


def _resolve_profile(document: Document) -> Resolved:
    shared = SharedProfiles()
    probed = {builtin_dir("profiles").resolve() / name: name for name in _PROBED}

    def read(path: Path) -> Document:
        if path not in probed:
            own = read_toml(path)
            return Document({"name": path.stem} | own.data, own.origins)
        data, notice = machine.describe(with_gpu=probed[path] == "auto")
        shared.notices.extend(filter(None, [notice]))
        return Document.at(_here("this machine"), {"name": probed[path]} | data)

    # A key that is missing is missing from the profile's own file, not from what names that.
    origins = {("extends",): document.origin(())} | {k: v for k, v in document.origins.items() if k}
    document = Document({"extends": "auto"} | document.data, origins)
    document = document.extended(partial(_locate_profile, shared), read, ())
    profile = _with_absolute_mtls_paths(document).validated(Profile)
    return profile, tuple(shared.notices), shared.commits


def _with_absolute_mtls_paths(document: Document) -> Document:
    """They need not exist yet, since a plan may be made for other machines."""
    cluster = document.data.get("cluster")
    for name in MTLS_FILES:
        if isinstance(cluster, dict) and (text := cluster.get(name)) and isinstance(text, str):
            if "-----BEGIN" in text:
                raise document.error(("cluster", name), "expected a file's path, not its content")
            path = os.path.normpath(document.origin(("cluster", name)).path(text))
            document = Document({"cluster": {name: path}}, {}).over(document)
    return document


def _locate_profile(shared: SharedProfiles, name: str, origin: Origin) -> Path:
    if name.startswith("git+"):
        return shared.locate(name, origin.folder)
    if name.lower().endswith(".toml"):
        if not (path := shared.beside(origin.folder, name) or origin.path(name)).exists():
            raise InputError(f"{path} does not exist")
        return path
    if (stem := name.strip().lower()) not in (names := builtin_names("profiles")):
        raise InputError(
            f"'{name}' is not a built-in profile or a .toml path; {suggest(stem, names)}"
        )
    return builtin_dir("profiles") / (stem if stem in _PROBED else f"{stem}.toml")
