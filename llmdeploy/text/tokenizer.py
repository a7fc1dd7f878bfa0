"""A GGUF file's tokenizer: SentencePiece, Gemma 4's, or byte-level BPE."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import cache
from typing import Any

import tokenizers
from gguf import TokenType
from gguf.vocab import bytes_to_unicode
from tokenizers import Regex, models, pre_tokenizers

from llmdeploy.checkpoint.header import Header
from llmdeploy.errors import InputError
from llmdeploy.text.dialects import well_formed
from llmdeploy.text.marks import TEXT_MARK, mark_as_text
from llmdeploy.text.pre_tokenizers import PRE_TOKENIZERS

_SPACE = "▁"
_BYTE_OF = {symbol: byte for byte, symbol in bytes_to_unicode().items()}
_TURN_ENDS = {
    "</s>", "<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>",
    "<|end|>", "<|return|>", "<|call|>", "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>",
    "[EOS]", "[EOT]", "<EOT>", "<|EOT|>", "<｜end▁of▁sentence｜>",
}  # fmt: skip
# gpt-oss separates its reasoning from its answer with these, so they end no turn and stay visible.
_HARMONY = {"<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>"}


class Tokenizer:
    def __init__(self, header: Header) -> None:
        prefix, self._name = "tokenizer.ggml.", header.name
        self._settings = {
            k.removeprefix(prefix): v for k, v in header.metadata.items() if k.startswith(prefix)
        }
        if (kind := self._settings.get("model")) not in ("llama", "gpt2", "gemma4"):
            raise InputError(f"{self._name}: the tokenizer '{kind}' is not supported")
        self.template = str(header.metadata.get("tokenizer.chat_template", ""))
        self._kind, self._sentencepiece = kind, kind != "gpt2"
        try:
            self._build()
        except (KeyError, TypeError, AttributeError, IndexError, ValueError) as error:
            if isinstance(error, InputError):
                raise
            raise InputError(f"{self._name}: its tokenizer is damaged ({error!r:.200})") from None

    def _build(self) -> None:
        settings = self._settings
        self.spellings: list[str] = [token.decode(errors="replace") for token in settings["tokens"]]
        self._types = list(
            map(int, settings.get("token_type", [TokenType.NORMAL] * len(self.spellings)))
        )
        self._ids = {spelling: i for i, spelling in enumerate(self.spellings)}
        legacy = self._kind == "llama"  # whose files may leave these out
        self.bos: int | None = settings.get("bos_token_id", 1 if legacy else None)
        self.eos: int | None = settings.get("eos_token_id", 2 if legacy else None)
        self._prefix = " " if legacy and settings.get("add_space_prefix", True) else ""
        build = {"llama": self._pieces, "gpt2": self._byte_level, "gemma4": self._gemma}
        self._inner, adds_bos = build[self._kind]()
        # Early Gemma 4 files say that it needs no BOS, and it does.
        wanted = settings.get("add_bos_token", adds_bos) or self._kind == "gemma4"
        self._adds_bos = wanted and self.bos is not None

        control = self._spelled(TokenType.CONTROL, TokenType.UNKNOWN)
        harmony = _HARMONY if "<|return|>" in self._ids else set()
        ends = (_TURN_ENDS - harmony) & self._ids.keys()
        if "<|tool_response>" in ends:  # in Gemma 4, </s> is just HTML
            ends.discard("</s>")
        stated = (settings.get(f"{name}_token_id") for name in ("eot", "eom"))
        self.turn_ends = {self.eos, *stated, *(self._ids[end] for end in ends)} - {None}
        self._silent = {self._ids[spelling] for spelling in (control | ends) - harmony}
        added = self._spelled(TokenType.USER_DEFINED)
        # A token such as <think> is structure too, if the template writes it.
        markup = {s for s in added if s[0] + s[-1] in ("<>", "[]") and s in self.template}
        reserved = control | ends | markup | harmony & self._ids.keys()
        self.reserved = {self._ids[spelling] for spelling in reserved}
        self.control, self._special = _any_of(reserved), _any_of(added | reserved)
        self.longest_spelling = max(map(len, self.spellings))

    def _spelled(self, *kinds: TokenType) -> set[str]:
        pairs = zip(self.spellings, self._types, strict=True)
        return {spelling for spelling, kind in pairs if kind in kinds and spelling}

    def _byte_level(self) -> tuple[Any, bool]:
        if (name := self._settings.get("pre")) not in PRE_TOKENIZERS:
            raise InputError(
                f"{self._name}: the pre-tokenizer '{name}' is not supported; "
                f"llmdeploy knows {', '.join(PRE_TOKENIZERS)}"
            )
        family = PRE_TOKENIZERS[name]
        merges = self._merges()
        model = models.BPE(self._ids, merges, ignore_merges=family.whole_words, byte_level=True)
        inner = tokenizers.Tokenizer(model)
        cuts = [pre_tokenizers.Split(Regex(pattern)) for pattern in family.patterns]
        inner.pre_tokenizer = pre_tokenizers.Sequence(cuts)
        return inner.compile(), family.adds_bos

    def _merges(self) -> list[tuple[str, str]]:
        """Some files hold merges of pieces that they lack, and these can never apply."""
        pairs = (
            merge.decode(errors="replace").partition(" ")[::2] for merge in self._settings["merges"]
        )
        return [
            (a, b) for a, b in pairs if a in self._ids and b in self._ids and a + b in self._ids
        ]

    def _gemma(self) -> tuple[Any, bool]:
        model = models.BPE(self._ids, self._merges(), byte_fallback=True)
        return tokenizers.Tokenizer(model).compile(), True

    def _pieces(self) -> tuple[Any, bool]:
        """SentencePiece joins the neighbours whose union scores best: BPE in that order."""
        ids, scores = self._ids, self._settings["scores"].tolist()
        merges = [
            (piece[:cut], piece[cut:])
            for piece in sorted(
                self._spelled(TokenType.NORMAL), key=lambda p: (-scores[ids[p]], -len(p), p)
            )
            for cut in range(len(piece) - 1, 0, -1)
            if piece[:cut] in ids and piece[cut:] in ids
        ]
        return tokenizers.Tokenizer(models.BPE(ids, merges, byte_fallback=True)).compile(), True

    def encode(self, text: str) -> list[int]:
        """Adds no BOS. A control token's spelling becomes that token, unless `as_text` saw it."""
        ids: list[int] = []
        for i, part in enumerate(self._special.split(well_formed(text))):
            if i % 2:
                ids.append(self._ids[part])
            elif part := part.replace(TEXT_MARK, ""):
                ids += self.encode_plain(self._prefix + part)
        return ids

    def encode_plain(self, text: str) -> list[int]:
        text = text.replace(" ", _SPACE) if self._sentencepiece else text
        if self._kind != "gemma4":
            return self._inner.encode(text).ids
        # A run of line breaks that is a token stays whole, whatever the merges would make of it.
        lines = filter(None, re.split(r"(\n+)", text))
        whole = ((self._ids.get(line) if line[0] == "\n" else None, line) for line in lines)
        return [
            i
            for one, line in whole
            for i in (self._inner.encode(line).ids if one is None else [one])
        ]

    def encode_prompt(self, text: str) -> list[int]:
        """With exactly one BOS, if the model wants one."""
        ids = self.encode(text)
        return (
            [self.bos, *ids]
            if self._adds_bos and self.bos is not None and ids[:1] != [self.bos]
            else ids
        )

    def as_text(self, text: str) -> str:
        """Marks the spellings of control tokens, so that a message cannot end its own turn."""
        return mark_as_text(self.control, text)

    def decode(self, ids: Iterable[int], show_control: bool = False) -> str:
        spell, data = cache(self.token_bytes), bytearray()
        for token in ids:
            data += spell(token, show_control)
        return data.decode(errors="replace")

    def token_bytes(self, token: int, show_control: bool = False) -> bytes:
        if (
            token >= len(self.spellings)
            or (token in self._silent and not show_control)
            or self._types[token] == TokenType.UNUSED
        ):
            return b""
        spelling, kind = self.spellings[token], self._types[token]
        if kind == TokenType.BYTE:
            return bytes.fromhex(spelling[3:5])
        if kind != TokenType.NORMAL:
            return spelling.encode()
        if self._sentencepiece:
            return spelling.replace(_SPACE, " ").encode()
        return b"".join(bytes([_BYTE_OF[c]]) if c in _BYTE_OF else c.encode() for c in spelling)


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(spellings, key=lambda spelling: (-len(spelling), spelling))
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
