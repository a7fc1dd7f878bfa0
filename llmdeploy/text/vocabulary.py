"""A GGUF file's tokens and tokenizer settings, and the check that its tokenizer is supported."""

from enum import StrEnum
from typing import Any

from gguf import TokenType

from llmdeploy.checkpoint.header import Header
from llmdeploy.errors import InputError
from llmdeploy.text.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer

SENTENCEPIECE_SPACE = "▁"
_PREFIX = "tokenizer.ggml."
_DEFAULT_PRE_TOKENIZER = "default"  # for files that are older than `tokenizer.ggml.pre`


class TokenizerKind(StrEnum):
    """The supported values of `tokenizer.ggml.model`."""

    SENTENCEPIECE = "llama"
    BYTE_LEVEL_BPE = "gpt2"
    GEMMA4 = "gemma4"
    WORDPIECE = "bert"
    UNIGRAM = "t5"


# What llama.cpp assumes for the keys that a file leaves out.
_DEFAULTS: dict[TokenizerKind, dict[str, Any]] = {
    TokenizerKind.SENTENCEPIECE: {
        "bos_token_id": 1,
        "eos_token_id": 2,
        "add_bos_token": True,
        "add_space_prefix": True,
    },
    TokenizerKind.WORDPIECE: {
        "unknown_token_id": 100,
        "cls_token_id": 101,
        "seperator_token_id": 102,  # GGUF spells it so.
        "token_type_count": 2,
    },
    TokenizerKind.UNIGRAM: {
        "eos_token_id": 1,
        "unknown_token_id": 2,
        "add_eos_token": True,
        "add_sep_token": True,
    },
}


def check_tokenizer(header: Header) -> None:
    """Refuses an unsupported tokenizer without building it.

    A header that describes none passes: safetensors keep theirs in other files.
    """
    kind = header.metadata.get(f"{_PREFIX}model")
    if kind is not None and str(kind) not in TokenizerKind:
        raise InputError(
            f"{header.name}: the tokenizer '{kind}' is not supported; "
            f"llmdeploy knows {', '.join(TokenizerKind)}"
        )
    name = str(header.metadata.get(f"{_PREFIX}pre", _DEFAULT_PRE_TOKENIZER))
    if kind == TokenizerKind.BYTE_LEVEL_BPE and name not in PRE_TOKENIZERS:
        raise InputError(f"{header.name}: the pre-tokenizer '{name}' is not supported")


class Vocabulary:
    """Reads a header that has passed `check_tokenizer`."""

    kind: TokenizerKind
    settings: dict[str, Any]  # the keys under `tokenizer.ggml.`, with their defaults
    texts: list[str]  # each token as the file spells it, by id
    types: list[int]  # each token's `TokenType`
    ids: dict[str, int]

    def __init__(self, header: Header) -> None:
        stored = {
            key.removeprefix(_PREFIX): value
            for key, value in header.metadata.items()
            if key.startswith(_PREFIX)
        }
        self.kind = TokenizerKind(stored["model"])
        self.settings = _DEFAULTS.get(self.kind, {}) | stored
        self.texts = [token.decode(errors="replace") for token in stored["tokens"]]
        self.types = list(map(int, stored.get("token_type", [TokenType.NORMAL] * len(self.texts))))
        self.ids = {text: token for token, text in enumerate(self.texts)}

        if self.kind is TokenizerKind.BYTE_LEVEL_BPE:
            self.settings.setdefault("add_bos_token", self.pre_tokenizer.adds_bos)
            self.settings.setdefault("add_sep_token", self.pre_tokenizer.adds_sep)
        elif self.kind is TokenizerKind.GEMMA4:  # It needs a BOS. Its early files say otherwise.
            self.settings["add_bos_token"] = True
        elif self.kind is TokenizerKind.WORDPIECE:  # Every input is [CLS] text [SEP].
            self.settings.setdefault("bos_token_id", self.settings["cls_token_id"])
            self.settings["eos_token_id"] = self.settings["seperator_token_id"]
            self.settings.update(add_bos_token=True, add_eos_token=True, add_sep_token=False)

    @property
    def pre_tokenizer(self) -> PreTokenizer:
        """Only byte-level BPE has one."""
        return PRE_TOKENIZERS[self.settings.get("pre", _DEFAULT_PRE_TOKENIZER)]

    def texts_with_type(self, *types: TokenType) -> set[str]:
        pairs = zip(self.texts, self.types, strict=True)
        return {text for text, token_type in pairs if token_type in types and text}

    def added_ids(self, flag: str, id_key: str) -> list[int]:
        """The token under `id_key` if the setting `flag` asks to add it to inputs, else nothing."""
        if self.settings.get(flag) and id_key in self.settings:
            return [self.settings[id_key]]
        return []
