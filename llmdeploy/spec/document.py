"""Settings merged from several places, each value remembering the file and line that gave it."""

from __future__ import annotations

import json
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError

from llmdeploy.credentials import redacted
from llmdeploy.errors import InputError, suggest
from pallas_kernels.tiles import CHOICES

MAX_FILE_BYTES = 1 << 20
MAX_EXTENDS = 16
Key = tuple[str | int, ...]
Model = TypeVar("Model", bound=BaseModel)


class Whole(dict[str, Any]):
    """A map that replaces the one that it overrides, instead of merging with it."""


@dataclass(frozen=True)
class Origin:
    label: str  # "recipe.yaml:12", or "--set"
    folder: Path  # what relative paths start from

    def path(self, text: str) -> Path:
        try:
            return (self.folder / Path(text).expanduser()).absolute()
        except RuntimeError:
            raise InputError(
                f"{self.label}: {text} starts with the home of no known user"
            ) from None


@dataclass(frozen=True)
class Document:
    data: dict[str, Any]
    origins: dict[Key, Origin] = field(repr=False)  # () stands for the whole

    @classmethod
    def at(cls, origin: Origin, data: dict[str, Any]) -> Document:
        return cls(data, dict.fromkeys(keys_of(data), origin))

    def origin(self, key: Key) -> Origin:
        return next(
            self.origins[key[:n]] for n in range(len(key), -1, -1) if key[:n] in self.origins
        )

    def error(self, key: Key, problem: str) -> InputError:
        name = ".".join(map(str, key))
        return InputError(f"{self.origin(key).label}: {name}{': ' if name else ''}{problem}")

    def part(self, name: str) -> Document:
        origins = {key[1:]: origin for key, origin in self.origins.items() if key[:1] == (name,)}
        return Document(self.data[name], origins)

    def over(self, base: Document) -> Document:
        """Maps merge, anything else replaces, and null brings the default back."""
        return Document(_merge(base.data, self.data), base.origins | self.origins)

    def extended(
        self,
        locate: Callable[[str, Origin], Path],
        read: Callable[[Path], Document],
        chain: tuple[Path, ...],
    ) -> Document:
        """This document over the files that its `extends` leads to. `chain` has led here."""
        data = dict(self.data)
        if (parent := data.pop("extends", None)) is None:
            return Document(_merge({}, data), self.origins)
        if not isinstance(parent, str):
            raise self.error(("extends",), "expected one name or path")
        try:
            path = locate(parent, self.origin(("extends",))).resolve()
        except InputError as error:
            raise self.error(("extends",), str(error)) from None
        if path in chain:
            cycle = " -> ".join(file.name for file in (*chain[chain.index(path) :], path))
            raise self.error(("extends",), f"these files form a cycle: {cycle}")
        if len(chain) > MAX_EXTENDS:
            raise self.error(("extends",), f"the chain is longer than the limit of {MAX_EXTENDS}")
        return Document(data, self.origins).over(read(path).extended(locate, read, (*chain, path)))

    def validated(self, model: type[Model]) -> Model:
        try:
            return model.model_validate(self.data)
        except ValidationError as failure:
            errors = failure.errors()
        # A misspelt key also makes the right one missing, and the spelling is the cause.
        errors = [error for error in errors if error["type"] != "missing"] or errors
        lines = (str(self.error(error["loc"], _explain(model, error))) for error in errors[:10])
        raise InputError("\n".join(lines))


def keys_of(value: Any, key: Key = ()) -> Iterator[Key]:
    yield key
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from keys_of(item, (*key, name))


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if data.startswith(b"GGUF"):
            raise InputError(f"{path} is a model; name it as model.source in a recipe")
        if len(data) > MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}:{line}: this is not UTF-8 or UTF-16 text; save it as UTF-8"
        ) from None


def _merge(base: Any, over: Any) -> Any:
    if not isinstance(over, dict):
        return over
    base = base if isinstance(base, dict) and not isinstance(over, Whole) else {}
    merged = base | {name: _merge(base.get(name), value) for name, value in over.items()}
    return {name: value for name, value in merged.items() if value is not None}


def _explain(model: type[BaseModel], error: Any) -> str:
    if error["type"] == "extra_forbidden":
        *parents, name = error["loc"]
        valid = list(_model_at(model, parents).model_fields) + ["extends"] * (not parents)
        homes = [".".join(key) for key in _paths(model) if key[-1] == name]
        return "unknown key; " + (
            f"did you mean '{homes[0]}'?" if homes else suggest(str(name), valid)
        )
    plain = {
        "missing": "this key is required",
        "model_type": "expected a map of keys and values",
        "tuple_type": "expected a list",
    }
    if error["type"] == "unexpected_keyword_argument":
        return "unknown key; " + suggest(str(error["loc"][-1]), CHOICES)
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    given = redacted(repr(error["input"]))
    return plain.get(error["type"]) or f"{error['msg'].lower()} (got {given:.60})"


def _inner_model(annotation: Any) -> type[BaseModel] | None:
    if get_origin(annotation) in (Union, types.UnionType, tuple, dict):
        return next(filter(None, map(_inner_model, get_args(annotation))), None)
    return (
        annotation if isinstance(annotation, type) and issubclass(annotation, BaseModel) else None
    )


def _model_at(model: type[BaseModel], key: list[str | int]) -> type[BaseModel]:
    for name in key:
        if name in model.model_fields:
            model = _inner_model(model.model_fields[str(name)].annotation) or model
    return model


def _paths(model: type[BaseModel]) -> Iterator[tuple[str, ...]]:
    for name, spec in model.model_fields.items():
        yield (name,)
        if isinstance(spec.annotation, type) and issubclass(spec.annotation, BaseModel):
            yield from ((name, *rest) for rest in _paths(spec.annotation))
