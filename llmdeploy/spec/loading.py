"""Finds recipes and profiles, follows `extends`, applies `--set`, and validates the result."""

import json
import os
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from llmdeploy.errors import InputError, suggest
from llmdeploy.spec.detected_profile import detect_profile
from llmdeploy.spec.document import Document, KeyPath, Origin, ReplacingMap, key_paths
from llmdeploy.spec.git_profiles import GitProfiles
from llmdeploy.spec.profile import MTLS_FILES, Profile
from llmdeploy.spec.recipe import HUB_PREFIX, Recipe
from llmdeploy.spec.syntax import MAX_DEPTH, parse_yaml, read_toml, read_yaml
from llmdeploy.storage import builtin_dir

RecipeLike = str | os.PathLike[str] | Mapping[str, Any]
# These built-in profiles have no file. They describe this machine, with and without its GPUs.
DETECTED_PROFILES = ("auto", "cpu")
_MODEL_FILE_KEYS = (
    ("model", "source"),
    ("model", "projector"),
    ("serving", "speculative", "source"),
)


class ResolvedProfile(NamedTuple):
    profile: Profile
    notices: tuple[str, ...]  # The user should be shown these.
    commits: dict[str, str]  # This has the commit of each file that came from git, by its address.


@dataclass(frozen=True)
class LoadedRecipe:
    """A validated recipe and its profile, which together are the planner's input."""

    recipe: Recipe
    profile: Profile
    notices: tuple[str, ...]  # As in ResolvedProfile.
    commits: dict[str, str]  # As in ResolvedProfile.
    document: Document  # It gives the file and line of each key, for the planner's errors.
    origin: str = ""  # This is the file's absolute path, or a built-in recipe's name.
    default_name: bool = False  # It is true if neither the file nor --set states a name.


def load_recipe(recipe: RecipeLike, settings: Sequence[str] = ()) -> LoadedRecipe:
    """Loads a path, a built-in name or a dict. `settings` are KEY=VALUE, as for `--set`."""
    chain: tuple[Path, ...]
    if isinstance(recipe, Mapping):
        # The trip through JSON copies the data, and turns paths into strings and tuples into lists.
        data = json.loads(json.dumps(dict(recipe), default=os.fspath))
        document = _expand_profile_name(Document.from_data(data, _origin_in_cwd("recipe")))
        chain = ()
        origin = ""
        default_name = False
    else:
        path = _locate_recipe(os.fspath(recipe), _origin_in_cwd("recipe"))
        document = _read_recipe(path)
        chain = (path.resolve(),)
        is_builtin = path.absolute().parent == builtin_dir("recipes")
        origin = path.stem if is_builtin else os.path.abspath(path)
        default_name = not document.data.get("name")
        if default_name:
            # A name is never inherited, or else two recipes would serve under the same one.
            document = Document(document.data | {"name": path.stem}, document.origins)

    document = document.resolve_extends(_locate_recipe, _read_recipe, chain)
    for setting in settings:
        override = _parse_setting(setting)
        if "name" in override.data:
            default_name = False
        document = override.merge_over(document)
    for key in _model_file_keys(document):
        document = _make_model_path_absolute(document, key)

    validated_recipe = document.validate(Recipe)
    if "profile" in document.data:
        resolved = _resolve_profile(document.section("profile"))
    else:
        resolved = load_profile("auto")
    return LoadedRecipe(
        recipe=validated_recipe,
        profile=resolved.profile,
        notices=resolved.notices,
        commits=resolved.commits,
        document=document,
        origin=origin,
        default_name=default_name,
    )


def load_profile(name: str) -> ResolvedProfile:
    """Loads a built-in name, the path of a .toml file, or a `git+` address."""
    return _resolve_profile(Document.from_data({"extends": name}, _origin_in_cwd("profile")))


def builtin_names(kind: str) -> list[str]:
    """Lists the built-in "recipes" or "profiles"."""
    stems = sorted(path.stem for path in builtin_dir(kind).iterdir() if path.is_file())
    return [*DETECTED_PROFILES, *stems] if kind == "profiles" else stems


def _origin_in_cwd(label: str) -> Origin:
    return Origin(label, Path.cwd())


def _locate_recipe(name: str, origin: Origin) -> Path:
    path = origin.absolute_path(name)
    if path.exists() and not path.is_dir():
        # A relative path is shorter in error messages.
        return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    stem = name.lower().removeprefix("recipes/").removesuffix(".yaml")
    names = builtin_names("recipes")
    if stem in names:
        return builtin_dir("recipes") / f"{stem}.yaml"
    raise InputError(f"{name} is neither a file nor a built-in recipe; {suggest(stem, names)}")


def _read_recipe(path: Path) -> Document:
    return _expand_profile_name(read_yaml(path))


def _expand_profile_name(document: Document) -> Document:
    """Turns `profile: NAME` into `profile: {extends: NAME}`, dropping any inherited overrides."""
    profile = document.data.get("profile")
    if profile is None or isinstance(profile, dict):
        return document
    origins = document.origins | {("profile", "extends"): document.origin(("profile",))}
    return Document(document.data | {"profile": ReplacingMap(extends=profile)}, origins)


def _parse_setting(setting: str) -> Document:
    """Turns one `--set KEY=VALUE` into a document with just that key."""
    dotted_key, equals_sign, text = setting.partition("=")
    if not equals_sign or not dotted_key.strip():
        raise InputError(f"--set {setting}: expected KEY=VALUE, such as serving.port=9000")
    value = text.strip()
    # Only lists, maps, quoted text and null are read as YAML, so that a name or a path needs no
    # second layer of quotes.
    if value.startswith(("[", "{", '"', "'")) or value in ("", "~", "null"):
        value, _ = parse_yaml(value, label=f"--set {dotted_key}")
    if dotted_key.count(".") > MAX_DEPTH:
        raise InputError(f"--set: a key has at most {MAX_DEPTH} parts")
    data = _nest(dotted_key.strip().split("."), value)
    if "extends" in data:
        raise InputError("--set cannot change extends; name that recipe instead")
    # The root is left out, so that an error about the whole recipe still points at its file.
    origins = {key: _origin_in_cwd("--set") for key in key_paths(data) if key}
    return _expand_profile_name(Document(data, origins))


def _model_file_keys(document: Document) -> list[KeyPath]:
    adapters = _get_value(document, ("model", "adapters"))
    count = len(adapters) if isinstance(adapters, list) else 0
    return [*_MODEL_FILE_KEYS, *(("model", "adapters", i, "source") for i in range(count))]


def _make_model_path_absolute(document: Document, key: KeyPath) -> Document:
    """Resolves a local path against the folder of the file that states it, and checks it."""
    source = _get_value(document, key)
    if not isinstance(source, str) or not source or source.startswith(HUB_PREFIX):
        return document
    model_is_on_hub = str(_get_value(document, ("model", "source"))).startswith(HUB_PREFIX)
    if key[-1] == "projector" and "/" not in source and model_is_on_hub:
        return document  # A bare name means a file of the model's own repository.
    path = document.origin(key).absolute_path(source)
    if not os.path.exists(path):
        hint = "" if Path(source).suffix else "; a hub repository is written hf://owner/name"
        raise document.error(key, f"{path} does not exist{hint}")
    return _replace_value(document, key, os.path.normpath(path))


def _get_value(document: Document, key: KeyPath) -> Any:
    """Returns the value at `key`, or None. The data is not validated yet, so it may be anything."""
    value: Any = document.data
    for name in key:
        if isinstance(name, int):
            value = value[name]
        else:
            value = value.get(name) if isinstance(value, dict) else None
    return value


def _replace_value(document: Document, key: KeyPath, value: Any) -> Document:
    """Returns the document with another value at an existing `key`, which keeps its origin."""
    replaced = Document(deepcopy(document.data), document.origins)
    _get_value(replaced, key[:-1])[key[-1]] = value
    return replaced


def _nest(key: Sequence[str], value: Any) -> Any:
    """Turns ("a", "b") and 1 into {"a": {"b": 1}}."""
    for name in reversed(key):
        value = {name: value}
    return value


def _resolve_profile(document: Document) -> ResolvedProfile:
    """Merges a recipe's `profile` map over all that it extends, which by default is `auto`."""
    notices: list[str] = []
    git_profiles = GitProfiles(notices)
    detected_names = {builtin_dir("profiles").resolve() / name: name for name in DETECTED_PROFILES}

    def read(path: Path) -> Document:
        if path not in detected_names:
            file = read_toml(path)
            return Document({"name": path.stem} | file.data, file.origins)
        name = detected_names[path]
        data, notice = detect_profile(with_gpus=name == "auto")
        if notice:
            notices.append(notice)
        return Document.from_data({"name": name} | data, _origin_in_cwd("this machine"))

    # The root's origin moves to `extends`. A missing key is then blamed on the profile's own file,
    # and not on the recipe that names it.
    origins = {key: origin for key, origin in document.origins.items() if key}
    origins.setdefault(("extends",), document.origin(()))
    document = Document({"extends": "auto"} | document.data, origins)
    document = document.resolve_extends(partial(_locate_profile, git_profiles), read)
    profile = _make_mtls_paths_absolute(document).validate(Profile)
    return ResolvedProfile(profile, tuple(notices), git_profiles.commits)


def _make_mtls_paths_absolute(document: Document) -> Document:
    """Resolves the paths without checking them, since a plan may be made for other machines."""
    for name in MTLS_FILES:
        key = ("cluster", name)
        text = _get_value(document, key)
        if not text or not isinstance(text, str):
            continue
        if "-----BEGIN" in text:
            raise document.error(key, "expected a file's path, not its content")
        path = document.origin(key).absolute_path(text)
        document = _replace_value(document, key, os.path.normpath(path))
    return document


def _locate_profile(git_profiles: GitProfiles, name: str, origin: Origin) -> Path:
    """Returns the profile's file. A detected profile gets a path that only stands for it."""
    if name.startswith("git+"):
        return git_profiles.locate(name, origin.folder)
    if name.lower().endswith(".toml"):
        path = git_profiles.locate_in_same_commit(name, origin.folder) or origin.absolute_path(name)
        if not path.exists():
            raise InputError(f"{path} does not exist")
        return path
    stem = name.strip().lower()
    names = builtin_names("profiles")
    if stem not in names:
        raise InputError(
            f"'{name}' is not a built-in profile or a .toml path; {suggest(stem, names)}"
        )
    return builtin_dir("profiles") / (stem if stem in DETECTED_PROFILES else f"{stem}.toml")
