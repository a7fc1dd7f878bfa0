"""Parses a llama.cpp command line. No message here repeats a value, since it might be a secret."""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import PureWindowsPath
from typing import Literal, NamedTuple

from llmdeploy.deploy.llama_flags import (
    IGNORED_BENCH_FLAGS,
    IGNORED_FLAGS,
    NEUTRAL_VALUES,
    OPTIONAL_VALUES,
    REFUSED_FLAGS,
    TRANSLATED_FLAGS,
)
from llmdeploy.errors import InputError

PROGRAMS = ("llama-server", "llama-cli", "llama-bench")
# A pasted command may still have the marks that continue a line in sh, cmd.exe or PowerShell.
_LINE_CONTINUATIONS = ("\\", "^", "`")
_Treatment = Literal["translate", "refuse", "ignore"]


class Argument(NamedTuple):
    """A flag of the command line that becomes part of the recipe."""

    option: str  # This is a key of TRANSLATED_FLAGS, such as "ctx_size".
    flag: str  # This is how the user spelt it, such as "-c".
    value: str  # It is "" for a flag that takes none.


@dataclass
class LlamaCommand:
    """A parsed command line, and the comments that are to stand above its recipe."""

    program: str
    arguments: list[Argument] = field(default_factory=list)
    flags_by_comment: dict[str, list[str]] = field(default_factory=dict)

    def add_comment(self, flag: str, comment: str) -> None:
        self.flags_by_comment.setdefault(comment, []).append(flag)

    def has(self, option: str) -> bool:
        return self.value(option) is not None

    def values(self, option: str) -> list[str]:
        return [argument.value for argument in self.arguments if argument.option == option]

    def value(self, option: str) -> str | None:
        """Returns the option's last value, or None if it is not given."""
        values = self.values(option)
        return values[-1] if values else None

    def number(self, option: str, number_type: type = int) -> int | None:
        value = self.value(option)
        if value is None:
            return None
        try:
            return number_type(value)
        except ValueError:
            raise InputError(f"{self.flag(option)} needs a number") from None

    def flag(self, option: str) -> str:
        """Returns how the user last spelt an option that is given."""
        return [argument.flag for argument in self.arguments if argument.option == option][-1]


class _KnownFlag(NamedTuple):
    pattern: str  # This is one spelling from the tables, which ends in "=" if it takes a value.
    treatment: _Treatment
    table_key: str  # This is the option for a translated flag, and the reason for any other.


def parse_command(words: Sequence[str]) -> LlamaCommand:
    """Takes the command's words, or the whole command as a single word."""
    if len(words) == 1:
        words = _split_line(words[0])
    remaining = [word for word in words if not _is_line_continuation(word)]
    variables = {}
    while remaining and re.match(r"\w+=", remaining[0]):
        name, _, value = remaining.pop(0).partition("=")
        variables[name] = value
    # A Windows path splits at both kinds of slash.
    program = PureWindowsPath(remaining[0]).name.lower().removesuffix(".exe") if remaining else ""
    if program not in PROGRAMS:
        raise InputError(f"expected a command after --, starting with one of {', '.join(PROGRAMS)}")

    command = LlamaCommand(program)
    for name, value in variables.items():
        _add_variable(command, name, value)
    refusals = []
    for flag, known, value in _parse_flags(remaining[1:], _known_flags(program)):
        if known.treatment == "ignore":
            command.add_comment(flag, known.table_key)
        elif known.treatment == "refuse" and _is_neutral(flag, value):
            command.add_comment(flag, "this value changes nothing")
        elif known.treatment == "refuse":
            refusals.append(f"{flag} cannot be imported: {known.table_key}")
        else:
            if program == "llama-bench" and "," in value:
                value = value.partition(",")[0]
                comment = "llama-bench tries each value in turn, and this is the first"
                command.add_comment(flag, comment)
            command.arguments.append(Argument(option=known.table_key, flag=flag, value=value))
    if refusals:
        raise InputError("\n".join(refusals))
    return command


def _split_line(line: str) -> list[str]:
    """Splits as a shell does, but keeps backslashes, which Windows paths and regexes have."""
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace_split = True
    lexer.escape = ""
    lexer.commenters = ""
    try:
        return list(lexer)
    except ValueError:
        raise InputError("the command has an unclosed quotation mark") from None


def _is_line_continuation(word: str) -> bool:
    # The empty word is not one, since it may be a flag's value.
    return word.isspace() or word.strip() in _LINE_CONTINUATIONS


def _add_variable(command: LlamaCommand, name: str, value: str) -> None:
    """Handles a NAME=VALUE that stands before the program."""
    if name.startswith("LLAMA_ARG_") or name == "LLAMA_CHAT_TEMPLATE_KWARGS":
        raise InputError(f"give {name} as a flag instead")
    if name == "LLAMA_API_KEY":
        command.arguments.append(Argument(option="api_key", flag=name, value=value))
    elif name == "CUDA_VISIBLE_DEVICES" and value in ("", "-1"):
        command.arguments.append(Argument(option="device", flag=name, value="none"))
    else:
        command.add_comment(name, "a recipe holds no variables, so set it for `apply` too")


def _known_flags(program: str) -> list[_KnownFlag]:
    """Lists every spelling in the tables. Where several match a flag, the first one counts."""

    def expand(table: dict[str, str], treatment: _Treatment) -> Iterator[_KnownFlag]:
        for table_key, patterns in table.items():
            for pattern in patterns.split():
                yield _KnownFlag(pattern, treatment, table_key)

    return [
        *expand(IGNORED_BENCH_FLAGS if program == "llama-bench" else {}, "ignore"),
        *expand(TRANSLATED_FLAGS, "translate"),
        *expand(REFUSED_FLAGS, "refuse"),
        *expand(IGNORED_FLAGS, "ignore"),
    ]


def _parse_flags(
    words: list[str], known_flags: list[_KnownFlag]
) -> Iterator[tuple[str, _KnownFlag, str]]:
    """Consumes `words`, and yields each flag with its entry in the tables and its value."""
    previous = "the program"
    while words:
        word = words.pop(0)
        if not word:
            continue
        if not word.startswith("-"):
            raise InputError(
                f"what follows {previous} is not a flag; quote a value that has spaces"
            )
        flag, equals_sign, value = word.partition("=")
        if len(flag.split()) > 1:
            raise InputError(f"{flag.split()[0]:.40} is quoted together with what follows it")
        if flag.startswith("--"):
            flag = flag.replace("_", "-")
        known = _look_up_flag(flag, known_flags)
        if not equals_sign:
            if known.pattern.endswith("="):
                if not words:
                    raise InputError(f"{flag} needs a value")
                value = words.pop(0)
            elif known.treatment == "ignore" and words and words[0] in OPTIONAL_VALUES:
                words.pop(0)
        yield flag, known, value
        previous = flag


def _look_up_flag(flag: str, known_flags: list[_KnownFlag]) -> _KnownFlag:
    for known in known_flags:
        if fnmatchcase(flag, known.pattern.rstrip("=")):
            return known
    raise InputError(f"the flag {flag:.40} is not known")


def _is_neutral(flag: str, value: str) -> bool:
    return any(
        flag in flags.split() and re.fullmatch(pattern, value)
        for flags, pattern in NEUTRAL_VALUES.items()
    )
