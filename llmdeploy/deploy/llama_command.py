"""Reads a llama.cpp command line. No message ever repeats a value that might be a secret."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import PureWindowsPath

from llmdeploy.deploy.llama_flags import BENCH, CARRIED, NEEDLESS, NEUTRAL, OPTIONAL_VALUES, REFUSED
from llmdeploy.errors import InputError

PROGRAMS = ("llama-server", "llama-cli", "llama-bench")
_CONTINUATIONS = ("\\", "^", "`", "")


@dataclass
class Command:
    program: str
    flags: list[tuple[str, str, str]] = field(default_factory=list)  # key, spelling and value
    comments: dict[str, list[str]] = field(default_factory=dict)  # flags, by what is said of them

    def comment(self, flag: str, reason: str) -> None:
        self.comments.setdefault(reason, []).append(flag)

    def text(self, key: str) -> str | None:
        """The last value given."""
        return {own: value for own, _, value in self.flags}.get(key)

    def spelling(self, key: str) -> str:
        return {own: flag for own, flag, _ in self.flags}[key]

    def number(self, key: str, kind: type = int) -> int | None:
        try:
            return None if (text := self.text(key)) is None else kind(text)
        except ValueError:
            raise InputError(f"{self.spelling(key)} needs a number") from None


def read_command(words: Sequence[str]) -> Command:
    rest = [
        word
        for word in (_split(words[0]) if len(words) == 1 else words)
        if not word or word.strip() not in _CONTINUATIONS  # "" may be a flag's value
    ]
    variables = {}
    while rest and re.match(r"\w+=", rest[0]):
        name, _, value = rest.pop(0).partition("=")
        variables[name] = value
    if (
        not rest
        or (program := PureWindowsPath(rest[0]).name.lower().removesuffix(".exe")) not in PROGRAMS
    ):
        raise InputError(f"expected a command after --, starting with one of {', '.join(PROGRAMS)}")
    command = Command(program)
    for name, value in variables.items():
        if name.startswith("LLAMA_ARG_") or name == "LLAMA_CHAT_TEMPLATE_KWARGS":
            raise InputError(f"give {name} as a flag instead")
        if name == "LLAMA_API_KEY":
            command.flags.append(("api_key", name, value))
        elif name == "CUDA_VISIBLE_DEVICES" and value in ("", "-1"):
            command.flags.append(("devices", name, "none"))
        else:
            command.comment(name, "a recipe holds no variables, so set it for `apply` too")
    refusals = []
    for flag, table, meaning, value in _flags(rest[1:], program == "llama-bench"):
        if table is REFUSED and _is_neutral(flag, value):
            command.comment(flag, "this value changes nothing")
            continue
        if table is REFUSED:
            refusals.append(f"{flag} cannot be imported: {meaning}")
            continue
        if table is not CARRIED:
            command.comment(flag, meaning)
            continue
        if program == "llama-bench" and "," in value:
            value = value.partition(",")[0]
            command.comment(flag, "llama-bench tries each value in turn, and this is the first")
        command.flags.append((meaning, flag, value))
    if refusals:
        raise InputError("\n".join(refusals))
    return command


def _is_neutral(flag: str, value: str) -> bool:
    patterns = (pattern for spellings, pattern in NEUTRAL.items() if flag in spellings.split())
    return any(re.fullmatch(pattern, value) for pattern in patterns)


def _split(line: str) -> list[str]:
    """A whole command in one argument. Backslashes stay, as in Windows paths and in regexes."""
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace_split, lexer.escape, lexer.commenters = True, "", ""
    try:
        return list(lexer)
    except ValueError:
        raise InputError("the command has an unclosed quotation mark") from None


def _flags(words: list[str], bench: bool) -> Iterator[tuple[str, dict[str, str], str, str]]:
    known = [
        (spelling, table, meaning)
        for table in (*[BENCH] * bench, CARRIED, REFUSED, NEEDLESS)
        for meaning, spellings in table.items()
        for spelling in spellings.split()
    ]
    flag = "the program"
    while words:
        if not (word := words.pop(0)):
            continue
        if not word.startswith("-"):
            raise InputError(f"what follows {flag} is not a flag; quote a value that has spaces")
        flag, joined, value = word.partition("=")
        if len(flag.split()) > 1:
            raise InputError(f"{flag.split()[0]:.40} is quoted together with what follows it")
        flag = flag.replace("_", "-") if flag.startswith("--") else flag
        if not (
            found := next((row for row in known if fnmatchcase(flag, row[0].rstrip("="))), None)
        ):
            raise InputError(f"the flag {flag:.40} is not known")
        spelling, table, meaning = found
        if not joined and spelling.endswith("="):
            if not words:
                raise InputError(f"{flag} needs a value")
            value = words.pop(0)
        elif not joined and table is NEEDLESS and words[:1] and words[0] in OPTIONAL_VALUES:
            words.pop(0)
        yield flag, table, meaning, value
