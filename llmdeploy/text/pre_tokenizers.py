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


_NOT_HAN = [rf"[{letters[1:-1]}&&[^\p{{Han}}]]" for letters in (_UPPER, _LOWER)]
_CJK_AND_MORE = r"[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}]+"
# DeepSeek LLM's letters are the cased ones, without these ranges.
_UNLISTED = (
    "560-588 10C7-10FF 1C80-1C8A 2D00-2D2D A790-A7FA AB30-AB68 10570-105BC 10D50-10D85 "
    "16E40-16ED3 1D400-1DF2A"
)
_RANGES = "".join(r"\x{{{}}}-\x{{{}}}".format(*each.split("-")) for each in _UNLISTED.split())
_CASED = rf"[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_RANGES}]]"


def _by_letters(digits: str, letters: str = r"\p{L}") -> str:
    word = r"\p{L}" if letters == r"\p{L}" else f"[{letters}]"
    return rf"{_SUFFIX}|{_LEAD}{word}+|\p{{N}}{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(
    suffix: str, digits: str, upper: str = _UPPER, lower: str = _LOWER, tail: str = "/"
) -> str:
    words = f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{tail}]*|{_SPACES}"


_FAMILIES = {
    "gpt-2": PreTokenizer((GPT2,)),
    "smollm starcoder": PreTokenizer((r"\p{N}", GPT2)),
    "llama-bpe llama3 llama-v3": PreTokenizer((_by_letters("{1,3}"),), True, True),
    "smaug-bpe dbrx": PreTokenizer((_by_letters("{1,3}"),)),
    "qwen2 deepseek-r1-qwen": PreTokenizer((_by_letters(""),)),
    "qwen35": PreTokenizer((_by_letters("", r"\p{L}\p{M}"),)),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", GPT2, "[0-9]{3}")),
    "kimi-k2": PreTokenizer(
        (r"\p{Han}+|" + _by_case(f"{_SUFFIX}?", "{1,3}", _NOT_HAN[0], _NOT_HAN[1], ""),)
    ),
    "deepseek-coder": PreTokenizer(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK_AND_MORE, r"\p{N}")
    ),
    "deepseek-llm": PreTokenizer(
        (
            r"[\r\n]",
            rf"\s?{_CASED}+",
            r"\s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3000}-\x{3002}]+",
            r"\s+$",
            _CJK_AND_MORE,
            r"\p{N}+",
        )
    ),
    "deepseek-v3": PreTokenizer(
        (
            r"\p{N}{1,3}",
            r"[\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+",
            r"[[:punct:]][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
            + _SPACES,
        )
    ),
    "tekken": PreTokenizer((_by_case("", ""),), True, True),
    "gpt-4o": PreTokenizer((_by_case(f"{_SUFFIX}?", "{1,3}"),)),
}
PRE_TOKENIZERS = {name: family for names, family in _FAMILIES.items() for name in names.split()}
