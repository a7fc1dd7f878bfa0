"""How each family of byte-level BPE models cuts text into words, by its name in GGUF files."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # each cuts the pieces that the one before left
    whole_words: bool = False  # a word that is in the vocabulary skips the merges
    adds_bos: bool = False  # unless the file says otherwise


_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_letters(digits: str) -> str:
    return rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(suffix: str, digits: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_FAMILIES = {
    "gpt-2": PreTokenizer((GPT2,)),
    "smollm starcoder": PreTokenizer((r"\p{N}", GPT2)),
    "llama-bpe llama3 llama-v3": PreTokenizer((_by_letters("{1,3}"),), True, True),
    "smaug-bpe dbrx": PreTokenizer((_by_letters("{1,3}"),)),
    "qwen2": PreTokenizer((_by_letters(""),)),
    "tekken": PreTokenizer((_by_case("", ""),), True, True),
    "gpt-4o": PreTokenizer((_by_case(f"{_SUFFIX}?", "{1,3}"),)),
}
PRE_TOKENIZERS = {name: family for names, family in _FAMILIES.items() for name in names.split()}
