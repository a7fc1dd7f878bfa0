"""The tokenizer that a GGUF file describes."""

import re
import unicodedata
from collections.abc import Iterable
from functools import cache

from gguf import TokenType
from gguf.vocab import bytes_to_unicode

from llmdeploy.checkpoint.header import Header
from llmdeploy.errors import InputError
from llmdeploy.progress import log
from llmdeploy.text.control_tokens import ESCAPE_MARK, escape_control_tokens
from llmdeploy.text.json_values import replace_lone_surrogates
from llmdeploy.text.special_tokens import SpecialTokens
from llmdeploy.text.subword_models import build_subword_model
from llmdeploy.text.vocabulary import (
    SENTENCEPIECE_SPACE,
    TokenizerKind,
    Vocabulary,
    check_tokenizer,
)

# Byte-level BPE writes each byte as one printable character.
_BYTE_BY_SYMBOL = {symbol: byte for byte, symbol in bytes_to_unicode().items()}
# Phi-3's special tokens swallow the white space after them, except for these. No GGUF key says so.
_PHI3_TOKENS_THAT_KEEP_SPACE = ("<unk>", "<s>", "<|endoftext|>")
_RERANK_FIELD = re.compile(r"\{(query|document)\}")


class Tokenizer:
    """Converts between text and token ids. Any thread may use it."""

    token_texts: list[str]  # each token as the file spells it, by id
    max_token_length: int  # in characters
    bos_id: int | None
    eos_id: int | None
    end_of_turn_ids: set[int]
    reserved_ids: set[int]  # the tokens that structure a conversation, which no message may spell
    control_pattern: re.Pattern[str]  # It matches the text of any reserved token.

    def __init__(self, header: Header) -> None:
        check_tokenizer(header)
        # The source of the chat template. It is empty if the model has none.
        self.chat_template = str(header.metadata.get("tokenizer.chat_template", ""))
        self._rerank_template = str(header.metadata.get("tokenizer.chat_template.rerank", ""))
        try:
            vocabulary = Vocabulary(header)
            self._subword_model = build_subword_model(vocabulary)
            self._special = SpecialTokens(vocabulary, self.chat_template + self._rerank_template)
            self.max_token_length = max(map(len, vocabulary.texts))
        except (KeyError, TypeError, AttributeError, IndexError, ValueError) as error:
            raise InputError(f"{header.name}: its tokenizer is damaged ({error!r:.200})") from None
        self._vocabulary = vocabulary
        settings = vocabulary.settings
        if vocabulary.kind is TokenizerKind.BYTE_LEVEL_BPE and "pre" not in settings:
            log.warning(
                "%s names no pre-tokenizer, so text may be split unlike in its training",
                header.name,
            )

        self.token_texts = vocabulary.texts
        self.bos_id = settings.get("bos_token_id")
        self.eos_id = settings.get("eos_token_id")
        self.end_of_turn_ids = self._special.end_of_turn_ids
        self.reserved_ids = self._special.reserved_ids
        self.control_pattern = self._special.reserved_pattern
        self._added_bos = vocabulary.added_ids("add_bos_token", "bos_token_id")
        self._added_eos = vocabulary.added_ids("add_eos_token", "eos_token_id")
        self._added_sep = vocabulary.added_ids("add_sep_token", "seperator_token_id")

        is_sentencepiece = vocabulary.kind is TokenizerKind.SENTENCEPIECE
        self._text_prefix = " " if is_sentencepiece and settings["add_space_prefix"] else ""
        self._strips_after_special = is_sentencepiece and header.architecture == "phi3"
        self._composes_accents = settings.get("normalizer.nfc", False)

    @property
    def bos_token(self) -> str:
        return "" if self.bos_id is None else self.decode([self.bos_id], show_control=True)

    @property
    def eos_token(self) -> str:
        return "" if self.eos_id is None else self.decode([self.eos_id], show_control=True)

    def encode_prompt(self, text: str) -> list[int]:
        """Works like `encode`, but starts with exactly one BOS if the model needs one."""
        ids = self.encode(text)
        return ids if ids[:1] == self._added_bos else self._added_bos + ids

    def encode_input(self, text: str, max_tokens: int | None = None) -> list[int]:
        """An embedding model's input. With `max_tokens`, the text is cut to fit among its marks."""
        ids = self.encode(text)
        if max_tokens is not None:
            del ids[_room_for_text(max_tokens, len(self._added_bos + self._added_eos)) :]
        return self._added_bos + ids + self._added_eos

    def encode_pair(
        self, query: str, document: str, max_tokens: int | None = None
    ) -> tuple[list[int], int]:
        """A reranker's input, and the index at which token type 1 starts, or else its length.

        With `max_tokens`, the longer text is cut first.
        """
        if self._rerank_template:
            ids = self._encode_rerank_prompt(query, document, max_tokens)
            return ids, len(ids)
        first = self.encode(query)
        second = self.encode(document)
        separator = self._added_eos + self._added_sep
        if max_tokens is not None:
            room = _room_for_text(max_tokens, len(self._added_bos + separator + self._added_eos))
            first, second = _cut_longest_first(first, second, room)
        first = self._added_bos + first + separator
        ids = first + second + self._added_eos
        has_token_types = (
            self._vocabulary.kind is TokenizerKind.WORDPIECE
            and self._vocabulary.settings["token_type_count"] > 1
        )
        return ids, len(first) if has_token_types else len(ids)

    def _encode_rerank_prompt(self, query: str, document: str, max_tokens: int | None) -> list[int]:
        ids = self._fill_rerank_template(query, document)
        if max_tokens is None or len(ids) <= max_tokens:
            return ids
        room = _room_for_text(max_tokens, len(self._fill_rerank_template("", "")))
        first, second = (
            self.encode(self.escape_control_tokens(text)) for text in (query, document)
        )
        # A text's tokens merge with the template's at its edges, so one cut may not be enough.
        while True:
            first, second = _cut_longest_first(first, second, room)
            ids = self._fill_rerank_template(self._cut_text(first), self._cut_text(second))
            if len(ids) <= max_tokens:
                return ids
            room = max(0, len(first + second) - (len(ids) - max_tokens))

    def _fill_rerank_template(self, query: str, document: str) -> list[int]:
        texts = {"query": query, "document": document}
        prompt = _RERANK_FIELD.sub(
            lambda field: self.escape_control_tokens(texts[field[1]]), self._rerank_template
        )
        return self.encode(prompt)

    def _cut_text(self, ids: list[int]) -> str:
        """The text of ids that may end in the middle of a character."""
        text = b"".join(map(self.token_bytes, ids)).decode(errors="ignore")
        return text.removeprefix(self._text_prefix)

    def encode(self, text: str) -> list[int]:
        """Adds no BOS. The text of a special token becomes that token, unless it is escaped."""
        parts = self._special.pattern.split(replace_lone_surrogates(text))
        ids = self._encode_between_special_tokens(parts[0])
        for special, following in zip(parts[1::2], parts[2::2], strict=True):
            ids.append(self._vocabulary.ids[special])
            if self._strips_after_special and special not in _PHI3_TOKENS_THAT_KEEP_SPACE:
                following = following.lstrip()
            ids += self._encode_between_special_tokens(following)
        return ids

    def _encode_between_special_tokens(self, text: str) -> list[int]:
        text = text.replace(ESCAPE_MARK, "")
        if self._composes_accents:
            text = unicodedata.normalize("NFC", text)
        return self.encode_ordinary(self._text_prefix + text) if text else []

    def encode_ordinary(self, text: str) -> list[int]:
        """Encodes text without looking for special tokens, and adds neither a BOS nor a space."""
        return self._subword_model(text)

    def escape_control_tokens(self, text: str) -> str:
        """Makes `encode` treat control tokens in the text as ordinary text."""
        return escape_control_tokens(self.control_pattern, text)

    def decode(self, ids: Iterable[int], show_control: bool = False) -> str:
        cached_token_bytes = cache(self.token_bytes)
        data = bytearray()
        for token in ids:
            data += cached_token_bytes(token, show_control)
        return data.decode(errors="replace")

    def token_bytes(self, token: int, show_control: bool = False) -> bytes:
        """The bytes that a token stands for, which need not be whole UTF-8 characters."""
        if token >= len(self.token_texts):  # A model may pad its vocabulary.
            return b""
        token_type = self._vocabulary.types[token]
        is_hidden = token in self._special.hidden_ids and not show_control
        if token_type == TokenType.UNUSED or is_hidden:
            return b""
        text = self.token_texts[token]
        if token_type == TokenType.BYTE:
            return bytes.fromhex(text[3:5])  # It is spelled like <0x0A>.
        if token_type != TokenType.NORMAL:
            return text.encode()
        if self._vocabulary.kind is not TokenizerKind.BYTE_LEVEL_BPE:
            return text.replace(SENTENCEPIECE_SPACE, " ").encode()
        return b"".join(
            bytes([_BYTE_BY_SYMBOL[symbol]]) if symbol in _BYTE_BY_SYMBOL else symbol.encode()
            for symbol in text
        )


def _room_for_text(max_tokens: int, num_fixed_tokens: int) -> int:
    if max_tokens < num_fixed_tokens:
        raise InputError(
            f"an input cannot be cut to {max_tokens} tokens: "
            f"this model adds {num_fixed_tokens} of its own"
        )
    return max_tokens - num_fixed_tokens


def _cut_longest_first(
    first: list[int], second: list[int], room: int
) -> tuple[list[int], list[int]]:
    """As in transformers, the shorter text keeps up to half of the room, rounded down."""
    if len(first) > len(second):
        second = second[: room // 2]
        return first[: room - len(second)], second
    first = first[: room // 2]
    return first, second[: room - len(first)]
