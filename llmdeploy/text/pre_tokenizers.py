"""The regexes with which each family of byte-level BPE models splits text into words.

A GGUF file names its family in `tokenizer.ggml.pre`.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # Each splits the pieces that the one before it left.
    ignore_merges: bool = False  # whether a word that is in the vocabulary skips the merges
    adds_bos: bool = False  # the default for files that do not say


GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_ONE_DIGIT = r"\p{N}"
_UP_TO_THREE_DIGITS = r"\p{N}{1,3}"
_CJK_AND_OTHER_SCRIPTS = r"[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}]+"

# These are the contents of character classes. Letters without a case count as both.
_LETTERS = r"\p{L}"
_UPPERCASE = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}"
_LOWERCASE = r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
_EXCEPT_HAN = r"&&[^\p{Han}]"

# DeepSeek LLM's letters are those that have a case, except for these ranges of code points.
_DEEPSEEK_EXCLUDED = (
    r"\x{560}-\x{588}\x{10C7}-\x{10FF}\x{1C80}-\x{1C8A}\x{2D00}-\x{2D2D}\x{A790}-\x{A7FA}"
    r"\x{AB30}-\x{AB68}\x{10570}-\x{105BC}\x{10D50}-\x{10D85}\x{16E40}-\x{16ED3}"
    r"\x{1D400}-\x{1DF2A}"
)
_DEEPSEEK_LETTER = rf"[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{_DEEPSEEK_EXCLUDED}]]"


def _llama3_style(digits: str, letters: str = _LETTERS) -> str:
    """A pattern in which a word is any run of letters, and a contraction is a word of its own."""
    letter = letters if letters == _LETTERS else f"[{letters}]"
    punctuation = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return "|".join([_CONTRACTION, f"{_WORD_PREFIX}{letter}+", digits, punctuation, _WHITESPACE])


def _gpt4o_style(
    digits: str,
    word_suffix: str = f"{_CONTRACTION}?",
    letter_filter: str = "",
    after_punctuation: str = r"\r\n/",
) -> str:
    """A pattern in which a capital after a lowercase letter starts a new word, as in camelCase."""
    upper = f"[{_UPPERCASE}{letter_filter}]"
    lower = f"[{_LOWERCASE}{letter_filter}]"
    return "|".join(
        [
            f"{_WORD_PREFIX}{upper}*{lower}+{word_suffix}",
            f"{_WORD_PREFIX}{upper}+{lower}*{word_suffix}",
            digits,
            rf" ?[^\s\p{{L}}\p{{N}}]+[{after_punctuation}]*",
            _WHITESPACE,
        ]
    )


_KIMI = r"\p{Han}+|" + _gpt4o_style(
    _UP_TO_THREE_DIGITS, letter_filter=_EXCEPT_HAN, after_punctuation=r"\r\n"
)

# Each key lists all the names of one family.
_FAMILIES = {
    ("gpt-2",): PreTokenizer((GPT2_PATTERN,)),
    ("smollm", "starcoder"): PreTokenizer((_ONE_DIGIT, GPT2_PATTERN)),
    ("llama-bpe", "llama3", "llama-v3"): PreTokenizer(
        (_llama3_style(_UP_TO_THREE_DIGITS),), ignore_merges=True, adds_bos=True
    ),
    ("smaug-bpe", "dbrx"): PreTokenizer((_llama3_style(_UP_TO_THREE_DIGITS),)),
    ("qwen2", "deepseek-r1-qwen"): PreTokenizer((_llama3_style(_ONE_DIGIT),)),
    ("qwen35",): PreTokenizer((_llama3_style(_ONE_DIGIT, letters=r"\p{L}\p{M}"),)),
    ("falcon",): PreTokenizer((r"[\p{P}$+<=>^~|`]+", GPT2_PATTERN, "[0-9]{3}")),
    ("kimi-k2",): PreTokenizer((_KIMI,)),
    ("deepseek-coder",): PreTokenizer(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK_AND_OTHER_SCRIPTS, _ONE_DIGIT)
    ),
    ("deepseek-llm",): PreTokenizer(
        (
            r"[\r\n]",
            rf"\s?{_DEEPSEEK_LETTER}+",
            r"\s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3000}-\x{3002}]+",
            r"\s+$",
            _CJK_AND_OTHER_SCRIPTS,
            r"\p{N}+",
        )
    ),
    ("deepseek-v3",): PreTokenizer(
        (
            _UP_TO_THREE_DIGITS,
            r"[\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+",
            r"[[:punct:]][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
            + _WHITESPACE,
        )
    ),
    ("tekken",): PreTokenizer(
        (_gpt4o_style(_ONE_DIGIT, word_suffix=""),), ignore_merges=True, adds_bos=True
    ),
    ("gpt-4o",): PreTokenizer((_gpt4o_style(_UP_TO_THREE_DIGITS),)),
}
PRE_TOKENIZERS = {name: family for names, family in _FAMILIES.items() for name in names}
