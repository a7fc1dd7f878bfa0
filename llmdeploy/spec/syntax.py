"""Parses YAML and TOML files into Documents, which know the line of each key."""

import json
import re
import tomllib
from pathlib import Path
from typing import Any

import yaml

from llmdeploy.credentials import redact_credentials
from llmdeploy.errors import InputError
from llmdeploy.spec.document import Document, KeyPath, Origin, key_paths

MAX_FILE_BYTES = 1 << 20
MAX_VALUES = 20_000  # They are counted after YAML's aliases are expanded.
MAX_DEPTH = 32
_SUPPORTED_YAML_TAGS = ("str", "int", "float", "bool", "null", "timestamp", "map", "seq", "value")
# Text copied from a web page often has one of these, and it looks just like a space.
_NO_BREAK_SPACE = "\xa0"
_TOML_TABLE_OR_KEY = re.compile(r"""\s*(?P<bracket>\[?)(?P<name>[\w."' -]+)[=\]]""")


def read_yaml(path: Path) -> Document:
    data, line_numbers = parse_yaml(_read_text(path), label=str(path))
    if not isinstance(data, dict):
        raise InputError(f"{path}:1: expected keys and values, starting with `model:`")
    return _make_document(path, data, line_numbers)


def parse_yaml(text: str, label: str) -> tuple[Any, dict[KeyPath, int]]:
    """Returns the data, and the line number of each key. Error messages start with `label`.

    Every scalar but null stays a string, and the schema converts it. So `name: no` is not a
    boolean, and `revision: 0123` is not an octal number.
    """
    converter = _YamlConverter(label)
    try:
        root = yaml.compose(text, yaml.SafeLoader)
        data = None if root is None else converter.convert(root, key=())
    except yaml.MarkedYAMLError as error:
        raise _yaml_syntax_error(error, text, label) from None
    except yaml.reader.ReaderError as error:
        line_number = _line_number_at(text, error.position)
        raise InputError(
            f"{label}:{line_number}: the character U+{error.character:04X} is not allowed"
        ) from None
    except RecursionError:
        raise InputError(f"{label}: nested deeper than the limit of {MAX_DEPTH} levels") from None
    return data, converter.line_numbers


class _YamlConverter:
    """Turns PyYAML's nodes into maps, lists and strings, and notes the line of each key."""

    def __init__(self, label: str) -> None:
        self.line_numbers: dict[KeyPath, int] = {(): 1}
        self._label = label
        self._num_values = 0

    def convert(self, node: yaml.Node, key: KeyPath) -> Any:
        self._num_values += 1
        if self._num_values > MAX_VALUES or len(key) > MAX_DEPTH:
            limits = f"{MAX_VALUES} values or {MAX_DEPTH} levels"
            raise self._error(node, f"with its aliases expanded, this passes the limit of {limits}")
        self.line_numbers.setdefault(key, node.start_mark.line + 1)
        tag = node.tag.removeprefix("tag:yaml.org,2002:")
        if tag not in _SUPPORTED_YAML_TAGS:
            raise self._error(node, f"the tag {tag} is not supported")
        if isinstance(node, yaml.ScalarNode):
            return None if tag == "null" else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self.convert(item, (*key, index)) for index, item in enumerate(node.value)]
        return self._convert_map(node, key)

    def _convert_map(self, node: yaml.Node, key: KeyPath) -> dict[str, Any]:
        result = {}
        for name_node, value_node in node.value:
            if not isinstance(name_node, yaml.ScalarNode):
                raise self._error(name_node, "a key must be plain text")
            child_key = (*key, name_node.value)
            if name_node.value in result:
                dotted_key = ".".join(map(str, child_key))
                first_line = self.line_numbers[child_key]
                raise self._error(
                    name_node, f"{dotted_key}: repeated key, first given on line {first_line}"
                )
            self.line_numbers[child_key] = name_node.start_mark.line + 1
            result[name_node.value] = self.convert(value_node, child_key)
        return result

    def _error(self, node: yaml.Node, problem: str) -> InputError:
        return InputError(f"{self._label}:{node.start_mark.line + 1}: {problem}")


def _yaml_syntax_error(error: yaml.MarkedYAMLError, text: str, label: str) -> InputError:
    line_number = error.problem_mark.line + 1 if error.problem_mark else 1
    if _NO_BREAK_SPACE in text:
        hint = f"; line {_line_number_at(text, text.index(_NO_BREAK_SPACE))} has a no-break space"
    elif "\\t" in str(error.problem):
        hint = "; use spaces, not tabs"
    else:
        hint = ""
    problem = " ".join(part for part in (error.context, error.problem) if part)
    return InputError(f"{label}:{line_number}: not valid YAML: {problem}{hint}")


def _line_number_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def read_toml(path: Path) -> Document:
    text = "\n".join(_read_text(path).splitlines())
    try:
        data = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        line = text.split("\n")[error.lineno - 1]
        quotation = redact_credentials(line.strip())
        hint = "; this line has a no-break space" if _NO_BREAK_SPACE in line else ""
        raise InputError(
            f"{path}:{error.lineno}: not valid TOML: {error.msg}: {quotation:.60}{hint}"
        ) from None
    except RecursionError:
        raise InputError(f"{path}: nested too deeply") from None
    scanned = _scan_toml_line_numbers(text)
    line_numbers: dict[KeyPath, int] = {(): 1}
    for key in key_paths(data):
        # The scan misses keys inside inline tables and arrays, which get their parent's line.
        line_numbers[key] = scanned.get(tuple(map(str, key)), line_numbers[key[:-1]])
    return _make_document(path, data, line_numbers)


def _scan_toml_line_numbers(text: str) -> dict[tuple[str, ...], int]:
    """Finds the line on which each table and key starts, which the TOML parser does not report."""
    line_numbers: dict[tuple[str, ...], int] = {}
    table: tuple[str, ...] = ()
    for line_number, line in enumerate(text.split("\n"), start=1):
        match = _TOML_TABLE_OR_KEY.match(line)
        if not match:
            continue
        parts = tuple(part.strip(" \"'") for part in match["name"].split("."))
        if match["bracket"]:
            table = key = parts
        else:
            key = table + parts
        for length in range(1, len(key) + 1):
            line_numbers.setdefault(key[:length], line_number)
    return line_numbers


def _make_document(path: Path, data: dict[str, Any], line_numbers: dict[KeyPath, int]) -> Document:
    origins = {key: Origin(f"{path}:{line}", path.parent) for key, line in line_numbers.items()}
    return Document(data, origins)


def _read_text(path: Path) -> str:
    """Reads a small file in UTF-8 or UTF-16, with or without a byte order mark."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if content.startswith(b"GGUF"):
        raise InputError(f"{path} is a model; name it as model.source in a recipe")
    if len(content) > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line_number = content.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}:{line_number}: this is not UTF-8 or UTF-16 text; save it as UTF-8"
        ) from None
