"""Settings merged from several places, each value remembering the file and line that gave it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from llmdeploy.errors import InputError
from llmdeploy.spec.validation_messages import explain_validation_error

MAX_EXTENDS_CHAIN = 16
_MAX_REPORTED_ERRORS = 10

# The way to a value through maps and lists, such as ("placement", 0, "to"). () is the root.
KeyPath = tuple[str | int, ...]


class ReplacingMap(dict[str, Any]):
    """A map that replaces the one that it overrides, instead of merging with it."""


@dataclass(frozen=True)
class Origin:
    """Where a value was written."""

    label: str  # Error messages start with this: "recipe.yaml:12", or "--set".
    folder: Path  # Relative paths in the value start from here.

    def absolute_path(self, text: str) -> Path:
        try:
            return (self.folder / Path(text).expanduser()).absolute()
        except RuntimeError:
            raise InputError(
                f"{self.label}: {text} starts with the home of no known user"
            ) from None


@dataclass(frozen=True)
class Document:
    """The nested data of a recipe or a profile before validation, and the origin of each key."""

    data: dict[str, Any]
    origins: dict[KeyPath, Origin] = field(repr=False)

    @classmethod
    def from_data(cls, data: dict[str, Any], origin: Origin) -> Document:
        """Returns a document whose keys all have the same origin."""
        return cls(data, dict.fromkeys(key_paths(data), origin))

    def origin(self, key: KeyPath) -> Origin:
        """Returns the origin of the key or, if it has none, that of its nearest parent."""
        while key and key not in self.origins:
            key = key[:-1]
        return self.origins[key]

    def error(self, key: KeyPath, problem: str) -> InputError:
        """Returns an error that reads "recipe.yaml:12: serving.port: PROBLEM"."""
        label = self.origin(key).label
        if dotted_key := ".".join(map(str, key)):
            return InputError(f"{label}: {dotted_key}: {problem}")
        return InputError(f"{label}: {problem}")

    def section(self, name: str) -> Document:
        """Returns the map under a top-level key as a document of its own."""
        origins = {key[1:]: origin for key, origin in self.origins.items() if key[:1] == (name,)}
        return Document(self.data[name], origins)

    def merge_over(self, base: Document) -> Document:
        """Returns `base` with this document's values over it.

        Maps merge key by key, and any other value replaces the old one. A null removes its key,
        which brings the default back.
        """
        return Document(_merge(base.data, self.data), base.origins | self.origins)

    def resolve_extends(
        self,
        locate: Callable[[str, Origin], Path],
        read: Callable[[Path], Document],
        chain: tuple[Path, ...] = (),
    ) -> Document:
        """Returns this document merged over the file that it `extends`, and that file's parents.

        `locate` finds the file that a value of `extends` means, and `read` parses it. `chain` holds
        the files that have led to this document, so that a cycle is noticed.
        """
        data = dict(self.data)
        parent_name = data.pop("extends", None)
        if parent_name is None:
            return Document(_merge({}, data), self.origins)  # The merge removes the nulls.
        key = ("extends",)
        if not isinstance(parent_name, str):
            raise self.error(key, "expected one name or path")
        try:
            path = locate(parent_name, self.origin(key)).resolve()
        except InputError as error:
            raise self.error(key, str(error)) from None
        if path in chain:
            cycle = " -> ".join(file.name for file in (*chain[chain.index(path) :], path))
            raise self.error(key, f"these files form a cycle: {cycle}")
        if len(chain) > MAX_EXTENDS_CHAIN:
            raise self.error(key, f"the chain is longer than the limit of {MAX_EXTENDS_CHAIN}")
        parent = read(path).resolve_extends(locate, read, chain=(*chain, path))
        return Document(data, self.origins).merge_over(parent)

    def validate[Schema: BaseModel](self, schema: type[Schema]) -> Schema:
        """Returns the data as a `schema`, or raises an error with a line for each mistake."""
        try:
            return schema.model_validate(self.data)
        except ValidationError as failure:
            errors = failure.errors()
        # A misspelt key also makes the right one missing, and only the spelling is the cause.
        causes = [error for error in errors if error["type"] != "missing"] or errors
        lines = [
            str(self.error(error["loc"], explain_validation_error(schema, error)))
            for error in causes[:_MAX_REPORTED_ERRORS]
        ]
        raise InputError("\n".join(lines))


def key_paths(value: Any, prefix: KeyPath = ()) -> Iterator[KeyPath]:
    """Yields the path of `value` and of all that is nested in it, parents before children."""
    yield prefix
    if isinstance(value, dict):
        for name, item in value.items():
            yield from key_paths(item, (*prefix, name))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from key_paths(item, (*prefix, index))


def _merge(base: Any, override: Any) -> Any:
    if not isinstance(override, dict):
        return override
    if not isinstance(base, dict) or isinstance(override, ReplacingMap):
        base = {}
    merged = base | {name: _merge(base.get(name), value) for name, value in override.items()}
    return {name: value for name, value in merged.items() if value is not None}
