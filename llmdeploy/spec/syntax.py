"""YAML and TOML text to Documents."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import tomli
import yaml

from llmdeploy.credentials import redacted
from llmdeploy.errors import InputError
from llmdeploy.spec.document import Document, Key, Origin, keys_of, read_text

MAX_VALUES = 20_000  # after aliases are expanded
MAX_DEPTH = 32
_CORE_TAGS = ("str", "int", "float", "bool", "null", "timestamp", "map", "seq", "value")


def read_yaml(path: Path) -> Document:
    data, lines = parse_yaml(read_text(path), str(path))
    if not isinstance(data, dict):
        raise InputError(f"{path}:1: expected keys and values, starting with `model:`")
    return Document(
        data, {key: Origin(f"{path}:{line}", path.parent) for key, line in lines.items()}
    )


def parse_yaml(text: str, name: str) -> tuple[Any, dict[Key, int]]:
    """Scalars stay text for the schema to read, so `name: no` and `revision: 0123` mean that."""
    lines: dict[Key, int] = {(): 1}
    visits = 0

    def refuse(node: yaml.Node, problem: str) -> InputError:
        return InputError(f"{name}:{node.start_mark.line + 1}: {problem}")

    def plain(node: yaml.Node, key: Key) -> Any:
        nonlocal visits
        visits += 1
        if visits > MAX_VALUES or len(key) > MAX_DEPTH:
            limits = f"{MAX_VALUES} values or {MAX_DEPTH} levels"
            raise refuse(node, f"with its aliases expanded, this passes the limit of {limits}")
        lines.setdefault(key, node.start_mark.line + 1)
        if (tag := node.tag.removeprefix("tag:yaml.org,2002:")) not in _CORE_TAGS:
            raise refuse(node, f"the tag {tag} is not supported")
        if isinstance(node, yaml.ScalarNode):
            return None if tag == "null" else node.value
        if isinstance(node, yaml.SequenceNode):
            return [plain(item, (*key, i)) for i, item in enumerate(node.value)]
        result = {}
        for label, item in node.value:
            if not isinstance(label, yaml.ScalarNode):
                raise refuse(label, "a key must be plain text")
            inner = (*key, label.value)
            if label.value in result:
                dotted = ".".join(map(str, inner))
                raise refuse(label, f"{dotted}: repeated key, first given on line {lines[inner]}")
            lines[inner] = label.start_mark.line + 1
            result[label.value] = plain(item, inner)
        return result

    try:
        root = yaml.compose(text, yaml.SafeLoader)
        return (None if root is None else plain(root, ())), lines
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = "; use spaces, not tabs" if "\\t" in str(error.problem) else ""
        if (at := text.find("\xa0")) >= 0:
            hint = f"; line {text.count(chr(10), 0, at) + 1} has a no-break space"
        problem = " ".join(filter(None, (error.context, error.problem)))
        raise InputError(f"{name}:{line}: not valid YAML: {problem}{hint}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError(
            f"{name}:{line}: the character U+{error.character:04X} is not allowed"
        ) from None
    except RecursionError:
        raise InputError(f"{name}: nested deeper than the limit of {MAX_DEPTH} levels") from None


def read_toml(path: Path) -> Document:
    text = "\n".join(read_text(path).splitlines())
    try:
        data = tomli.loads(text)
    except tomli.TOMLDecodeError as error:
        whole_line = text.split("\n")[error.lineno - 1]
        line = redacted(whole_line.strip())
        hint = "; this line has a no-break space" if "\xa0" in whole_line else ""
        raise InputError(
            f"{path}:{error.lineno}: not valid TOML: {error.msg}: {line:.60}{hint}"
        ) from None
    except RecursionError:
        raise InputError(f"{path}: nested too deeply") from None
    lines = _toml_lines(text)
    known: dict[Key, int] = {(): 1}
    for key in keys_of(data):
        known[key] = lines.get(tuple(map(str, key)), known[key[:-1]])
    return Document(
        data, {key: Origin(f"{path}:{line}", path.parent) for key, line in known.items()}
    )


def _toml_lines(text: str) -> dict[tuple[str, ...], int]:
    """Where each table and key starts, which the parser does not tell."""
    lines: dict[tuple[str, ...], int] = {}
    table: tuple[str, ...] = ()
    for number, line in enumerate(text.split("\n"), 1):
        if match := re.match(r"""\s*(\[?)([\w."' -]+)[=\]]""", line):
            parts = tuple(part.strip(" \"'") for part in match[2].split("."))
            table = parts if match[1] else table
            key = table if match[1] else table + parts
            for n in range(1, len(key) + 1):
                lines.setdefault(key[:n], number)
    return lines
