"""The regexes with which each family of byte-level BPE models splits text into words.

A GGUF file names its family in `tokenizer.ggml.pre`.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # Each splits the pieces that the one before it left.
    ignore_merges: bool = False  # whether a word that is in the vocabulary skips the merges
    adds_bos: bool = False  # the default for files that do not say
    adds_sep: bool = False  # likewise, for the separator between a pair of texts


GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s+(?!\S)|\s+"
_WHITESPACE = rf"\s*[\r\n]+|{_SPACES}"
_WHITESPACE_TO_ONE_BREAK = rf"\s*[\r\n]|{_SPACES}"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_ONE_DIGIT = r"\p{N}"
_UP_TO_THREE_DIGITS = r"\p{N}{1,3}"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"  # groups of three, counted from the right
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
_CJK_AND_OTHER_SCRIPTS = r"[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}]+"

# These are the contents of character classes. Letters without a case count as both.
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


def _llama3_style(
    digits: str,
    word: str = r"\p{L}+",
    symbols: str = rf"{_SYMBOLS}[\r\n]*",
    whitespace: str = _WHITESPACE,
) -> str:
    """A pattern in which a word is any run of letters, and a contraction is a word of its own."""
    return "|".join([_CONTRACTION, _WORD_PREFIX + word, digits, symbols, whitespace])


def _camel_case_words(suffix: str = f"{_CONTRACTION}?", letter_filter: str = "") -> str:
    """A capital after a lowercase letter starts a new word."""
    upper = f"[{_UPPERCASE}{letter_filter}]"
    lower = f"[{_LOWERCASE}{letter_filter}]"
    return f"{_WORD_PREFIX}{upper}*{lower}+{suffix}|{_WORD_PREFIX}{upper}+{lower}*{suffix}"


def _gpt4o_style(digits: str, words: str = _camel_case_words(), breaks: str = r"\r\n/") -> str:
    return "|".join([words, digits, f"{_SYMBOLS}[{breaks}]*", _WHITESPACE])


_LLAMA3 = _llama3_style(_UP_TO_THREE_DIGITS)
_QWEN2 = _llama3_style(_ONE_DIGIT)
_QWEN35 = _llama3_style(
    _ONE_DIGIT, word=r"[\p{L}\p{M}]+", symbols=r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
)
_EXAONE_MOE = _llama3_style(
    _ONE_DIGIT,
    word=r"(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+",
    symbols=rf"{_SYMBOLS}[\r\n/]?",
    whitespace=_WHITESPACE_TO_ONE_BREAK,
)
_JAIS2_SPACES = "|".join(
    rf"\s{{{count}}}(?!\S)" for count in (512, 256, 128, 64, 32, 16, 8, 4, "1,2")
)
_JAIS2 = _llama3_style(_UP_TO_THREE_DIGITS, whitespace=rf"\s*[\r\n]+|{_JAIS2_SPACES}|\s{{1}}")
_K2_HORIZON = _llama3_style(_UP_TO_THREE_DIGITS, word=r"[\p{L}\p{M}\x{200C}\x{200D}]+")

_GPT4O = _gpt4o_style(_UP_TO_THREE_DIGITS)
_TEKKEN_WORDS = _camel_case_words(suffix="")
_KIMI = r"\p{Han}+|" + _gpt4o_style(
    _UP_TO_THREE_DIGITS, words=_camel_case_words(letter_filter=_EXCEPT_HAN), breaks=r"\r\n"
)

_DEEPSEEK3_WORDS = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
)
_PUNCTUATION = r" ?[\p{P}\p{S}]+"
_DEEPSEEK3_REST = rf"{_PUNCTUATION}[\r\n]*|{_WHITESPACE}"
_DEEPSEEK3 = f"{_DEEPSEEK3_WORDS}|{_DEEPSEEK3_REST}"

_BLOOM = r" ?[^(\s|.,!?…\x{3002}\x{FF0C}\x{3001}\x{964}\x{6D4}\x{60C})]+"
_AFMOE_SCRIPTS = (
    r"[\x{4E00}-\x{9FFF}\x{3400}-\x{4DBF}\x{F900}-\x{FAFF}\x{3040}-\x{30FF}\x{FF65}-\x{FF9F}"
    r"\x{2F00}-\x{2FDF}\x{E40}-\x{EFF}\x{1780}-\x{17FF}\x{1000}-\x{109F}\x{AA60}-\x{AA7F}"
    r"\x{A9E0}-\x{A9FF}\x{AC00}-\x{D7AF}\x{1100}-\x{11FF}]+"
)
_YOUTU_SCRIPTS = (
    r"[\x{AC00}-\x{D7A3}\x{3131}-\x{318E}]+|[\x{FF01}\x{2026}\x{201C}\x{201D}\x{2018}\x{2019}"
    r"\x{2014}\x{FF1A}\x{FF1B}\x{FF0C}\x{3001}-\x{303F}\x{FE30}-\x{FE4F}]+|[\x{3105}-\x{312F}]+|"
) + _HAN_AND_KANA

# Each key lists all the names of one family. Converted files get the first name that fits.
_FAMILIES = {
    (
        "gpt-2 phi-2 jina-es jina-de jina-v2-es jina-v2-de gigachat a.x-4.0 mellum modern-bert "
        "mpt olmo jais trillion granite-docling exaone4"
    ): PreTokenizer((GPT2_PATTERN,)),
    "roberta-bpe jina-v1-en jina-v2-code": PreTokenizer((GPT2_PATTERN,), adds_sep=True),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": PreTokenizer(
        (_ONE_DIGIT, GPT2_PATTERN)
    ),
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", GPT2_PATTERN, r"\p{N}+", "[0-9]{3}")),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", GPT2_PATTERN, "[0-9]{3}")),
    "chameleon": PreTokenizer(
        (
            "<sentinel:[0-9]+>",
            "IMGIMG[A-I]{1,4}Z",
            r"[\t\n]| {4}| {2}",
            _ONE_DIGIT,
            r"[\p{P}!-/:-@\[-`{-~]",
            GPT2_PATTERN,
        ),
        adds_bos=True,
    ),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 jina-v5-nano lfm2": PreTokenizer(
        (_LLAMA3,), ignore_merges=True, adds_bos=True
    ),
    "glm4 glm5": PreTokenizer((_LLAMA3,), ignore_merges=True),
    "smaug-bpe dbrx chatglm-bpe": PreTokenizer((_LLAMA3,)),
    "jais-2": PreTokenizer((_JAIS2,)),
    "k2-horizon": PreTokenizer((_K2_HORIZON,)),
    "minicpm5": PreTokenizer((_UP_TO_THREE_DIGITS, _llama3_style(r"\p{N}+")), ignore_merges=True),
    (
        "qwen2 deepseek-r1-qwen kormo f2llmv2 domyn-edge megrez stablelm2 hunyuan solar-open grok-2"
    ): PreTokenizer((_QWEN2,)),
    "qwen35": PreTokenizer((_QWEN35,)),
    "laguna": PreTokenizer((r"[^\n]+|\n+", _QWEN2)),
    "ufakzeka": PreTokenizer((_QWEN2.removeprefix(f"{_CONTRACTION}|"),)),
    "seed-coder": PreTokenizer((_llama3_style(_ONE_DIGIT, symbols=_SYMBOLS),)),
    "bailingmoe bailingmoe2 llada-moe": PreTokenizer(
        (_llama3_style(_ONE_DIGIT, whitespace=_WHITESPACE_TO_ONE_BREAK),)
    ),
    "exaone-moe": PreTokenizer((_EXAONE_MOE,)),
    "gpt-4o llama4 kanana2 talkie minimax-m2": PreTokenizer((_GPT4O,)),
    "granite-embed-multi-97m inkling2": PreTokenizer((_GPT4O,), ignore_merges=True),
    "tiny_aya cohere2moe": PreTokenizer((r"\d{1,3}(?=(?:\d{3})*\b)", _GPT4O)),
    "youtu": PreTokenizer((_YOUTU_SCRIPTS, _gpt4o_style(_ONE_DIGIT)), ignore_merges=True),
    "tekken pixtral": PreTokenizer(
        (_gpt4o_style(_ONE_DIGIT, _TEKKEN_WORDS),), ignore_merges=True, adds_bos=True
    ),
    "tekken-num3": PreTokenizer(
        (_gpt4o_style(_THOUSANDS, _TEKKEN_WORDS),), ignore_merges=True, adds_bos=True
    ),
    "kimi-k2": PreTokenizer((_KIMI,)),
    "deepseek-coder": PreTokenizer(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK_AND_OTHER_SCRIPTS, _ONE_DIGIT)
    ),
    "deepseek-llm": PreTokenizer(
        (
            r"[\r\n]",
            rf"\s?{_DEEPSEEK_LETTER}+",
            r"\s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3000}-\x{3002}]+",
            r"\s+$",
            _CJK_AND_OTHER_SCRIPTS,
            r"\p{N}+",
        )
    ),
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4": PreTokenizer(
        (_UP_TO_THREE_DIGITS, _HAN_AND_KANA, _DEEPSEEK3)
    ),
    "spark2_5": PreTokenizer(
        (
            _UP_TO_THREE_DIGITS,
            _HAN_AND_KANA,
            rf"{_DEEPSEEK3_WORDS}|{_PUNCTUATION}|[\r\n]|{_SPACES}",
            _ONE_DIGIT,
        )
    ),
    "flint": PreTokenizer(
        (_UP_TO_THREE_DIGITS, _HAN_AND_KANA, f"{_camel_case_words()}|{_DEEPSEEK3_REST}")
    ),
    "afmoe": PreTokenizer((_THOUSANDS, _AFMOE_SCRIPTS, _DEEPSEEK3)),
    "bloom poro-chat gpt3-finnish": PreTokenizer((_BLOOM,)),
    "viking": PreTokenizer((_BLOOM, _ONE_DIGIT)),
    "superbpe": PreTokenizer((r"\p{N}+", r"(?=(?:\d{3})+(?!\d))")),
    "zonos3": PreTokenizer((r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)",)),
}
PRE_TOKENIZERS = {name: family for names, family in _FAMILIES.items() for name in names.split()}
