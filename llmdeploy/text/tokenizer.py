"""The tokenizer that a GGUF file describes: SentencePiece, byte-level BPE, or Gemma 4's BPE."""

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
from llmdeploy.text.control_tokens import ESCAPE_MARK, escape_control_tokens
from llmdeploy.text.json_values import replace_lone_surrogates
from llmdeploy.text.pre_tokenizers import PRE_TOKENIZERS

_METADATA_PREFIX = "tokenizer.ggml."
# These are the supported values of `tokenizer.ggml.model`.
_SENTENCEPIECE = "llama"
_BYTE_LEVEL_BPE = "gpt2"
_GEMMA4 = "gemma4"

_SENTENCEPIECE_SPACE = "▁"
# Byte-level BPE writes each byte as one printable character.
_BYTE_BY_SYMBOL = {symbol: byte for byte, symbol in bytes_to_unicode().items()}

# Each of these ends a turn if the vocabulary has it. llama.cpp calls them EOG tokens.
_END_OF_TURN_TOKENS = {
    "</s>", "<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>",
    "<|end|>", "<|return|>", "<|call|>", "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>",
    "[EOS]", "[EOT]", "<EOT>", "<|EOT|>", "<｜end▁of▁sentence｜>",
}  # fmt: skip
# gpt-oss separates its reasoning from its answer with these, so they end no turn and stay visible.
_HARMONY_TOKENS = {"<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>"}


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
        self._file_name = header.name
        self._metadata = {
            key.removeprefix(_METADATA_PREFIX): value
            for key, value in header.metadata.items()
            if key.startswith(_METADATA_PREFIX)
        }
        self._kind = self._metadata.get("model")
        if self._kind not in (_SENTENCEPIECE, _BYTE_LEVEL_BPE, _GEMMA4):
            raise InputError(f"{header.name}: the tokenizer '{self._kind}' is not supported")
        # The source of the chat template. It is empty if the model has none.
        self.chat_template = str(header.metadata.get("tokenizer.chat_template", ""))
        try:
            self._read_vocabulary()
            self._build_encoder()
            self._classify_special_tokens()
        except InputError:
            raise
        except (KeyError, TypeError, AttributeError, IndexError, ValueError) as error:
            raise InputError(f"{header.name}: its tokenizer is damaged ({error!r:.200})") from None

    def _read_vocabulary(self) -> None:
        metadata = self._metadata
        self.token_texts = [token.decode(errors="replace") for token in metadata["tokens"]]
        types = metadata.get("token_type", [TokenType.NORMAL] * len(self.token_texts))
        self._token_types = list(map(int, types))
        self._ids = {text: token for token, text in enumerate(self.token_texts)}
        # A SentencePiece file may leave these three out.
        is_sentencepiece = self._kind == _SENTENCEPIECE
        self.bos_id = metadata.get("bos_token_id", 1 if is_sentencepiece else None)
        self.eos_id = metadata.get("eos_token_id", 2 if is_sentencepiece else None)
        adds_space = is_sentencepiece and metadata.get("add_space_prefix", True)
        self._text_prefix = " " if adds_space else ""

    def _build_encoder(self) -> None:
        if self._kind == _BYTE_LEVEL_BPE:
            self._encoder, default_adds_bos = self._byte_level_encoder()
            self._adds_bos = self._metadata.get("add_bos_token", default_adds_bos)
        elif self._kind == _SENTENCEPIECE:
            self._encoder = self._byte_fallback_encoder(self._merges_from_scores())
            self._adds_bos = self._metadata.get("add_bos_token", True)
        else:
            self._encoder = self._byte_fallback_encoder(self._stored_merges())
            self._adds_bos = True  # Gemma 4 needs a BOS, although its early files say otherwise.

    def _byte_level_encoder(self) -> tuple[Any, bool]:
        """Also returns whether models of this family usually start with a BOS."""
        name = self._metadata.get("pre")
        if name not in PRE_TOKENIZERS:
            raise InputError(
                f"{self._file_name}: the pre-tokenizer '{name}' is not supported; "
                f"llmdeploy knows {', '.join(PRE_TOKENIZERS)}"
            )
        family = PRE_TOKENIZERS[name]
        model = models.BPE(
            self._ids, self._stored_merges(), ignore_merges=family.ignore_merges, byte_level=True
        )
        encoder = tokenizers.Tokenizer(model)
        splits = [pre_tokenizers.Split(Regex(pattern)) for pattern in family.patterns]
        encoder.pre_tokenizer = pre_tokenizers.Sequence(splits)
        return encoder.compile(), family.adds_bos

    def _byte_fallback_encoder(self, merges: list[tuple[str, str]]) -> Any:
        return tokenizers.Tokenizer(models.BPE(self._ids, merges, byte_fallback=True)).compile()

    def _stored_merges(self) -> list[tuple[str, str]]:
        """Some files hold merges of tokens that they lack. These never apply, and are left out."""
        ids = self._ids
        merges = []
        for merge in self._metadata["merges"]:
            left, _, right = merge.decode(errors="replace").partition(" ")
            if left in ids and right in ids and left + right in ids:
                merges.append((left, right))
        return merges

    def _merges_from_scores(self) -> list[tuple[str, str]]:
        """SentencePiece joins the two neighbours whose union has the best score.

        That is the same as BPE with every possible merge, in the order of the scores.
        """
        ids = self._ids
        scores = self._metadata["scores"].tolist()
        best_first = sorted(
            self._texts_with_type(TokenType.NORMAL),
            key=lambda text: (-scores[ids[text]], -len(text), text),
        )
        return [
            (text[:split], text[split:])
            for text in best_first
            for split in range(len(text) - 1, 0, -1)
            if text[:split] in ids and text[split:] in ids
        ]

    def _classify_special_tokens(self) -> None:
        ids = self._ids
        control = self._texts_with_type(TokenType.CONTROL, TokenType.UNKNOWN)
        user_defined = self._texts_with_type(TokenType.USER_DEFINED)
        harmony = _HARMONY_TOKENS & ids.keys() if "<|return|>" in ids else set()

        end_of_turn = (_END_OF_TURN_TOKENS - harmony) & ids.keys()
        if "<|tool_response>" in end_of_turn:  # In Gemma 4, </s> is only an HTML tag.
            end_of_turn.discard("</s>")
        declared_ids = [self.eos_id, *map(self._metadata.get, ("eot_token_id", "eom_token_id"))]
        self.end_of_turn_ids = {token for token in declared_ids if token is not None}
        self.end_of_turn_ids.update(ids[text] for text in end_of_turn)
        self._hidden_ids = {ids[text] for text in (control | end_of_turn) - harmony}

        # A user-defined token such as <think> is structure too, if the chat template writes it.
        markup = {
            text
            for text in user_defined
            if text[0] + text[-1] in ("<>", "[]") and text in self.chat_template
        }
        reserved = control | end_of_turn | markup | harmony
        self.reserved_ids = {ids[text] for text in reserved}
        self.control_pattern = _pattern_for_any(reserved)
        self._special_pattern = _pattern_for_any(user_defined | reserved)
        self.max_token_length = max(map(len, self.token_texts))

    def _texts_with_type(self, *types: TokenType) -> set[str]:
        pairs = zip(self.token_texts, self._token_types, strict=True)
        return {text for text, token_type in pairs if token_type in types and text}

    @property
    def bos_token(self) -> str:
        return "" if self.bos_id is None else self.decode([self.bos_id], show_control=True)

    @property
    def eos_token(self) -> str:
        return "" if self.eos_id is None else self.decode([self.eos_id], show_control=True)

    def encode_prompt(self, text: str) -> list[int]:
        """Works like `encode`, but starts with exactly one BOS if the model needs one."""
        ids = self.encode(text)
        if self._adds_bos and self.bos_id is not None and ids[:1] != [self.bos_id]:
            return [self.bos_id, *ids]
        return ids

    def encode(self, text: str) -> list[int]:
        """Adds no BOS. The text of a special token becomes that token, unless it is escaped."""
        ids: list[int] = []
        for i, part in enumerate(self._special_pattern.split(replace_lone_surrogates(text))):
            is_special_token = i % 2 == 1
            if is_special_token:
                ids.append(self._ids[part])
            elif part := part.replace(ESCAPE_MARK, ""):
                ids += self.encode_ordinary(self._text_prefix + part)
        return ids

    def encode_ordinary(self, text: str) -> list[int]:
        """Encodes text without looking for special tokens, and adds neither a BOS nor a space."""
        if self._kind != _BYTE_LEVEL_BPE:
            text = text.replace(" ", _SENTENCEPIECE_SPACE)
        if self._kind != _GEMMA4:
            return self._encoder.encode(text).ids
        # A run of line breaks that is a token stays whole, whatever the merges would make of it.
        ids = []
        for part in re.split(r"(\n+)", text):
            if part.startswith("\n") and part in self._ids:
                ids.append(self._ids[part])
            elif part:
                ids += self._encoder.encode(part).ids
        return ids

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
        token_type = self._token_types[token]
        if token_type == TokenType.UNUSED or (token in self._hidden_ids and not show_control):
            return b""
        text = self.token_texts[token]
        if token_type == TokenType.BYTE:
            return bytes.fromhex(text[3:5])  # It is spelled like <0x0A>.
        if token_type != TokenType.NORMAL:
            return text.encode()
        if self._kind != _BYTE_LEVEL_BPE:
            return text.replace(_SENTENCEPIECE_SPACE, " ").encode()
        return b"".join(
            bytes([_BYTE_BY_SYMBOL[symbol]]) if symbol in _BYTE_BY_SYMBOL else symbol.encode()
            for symbol in text
        )


def _pattern_for_any(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern that captures the longest of `texts` at a position, and nothing else."""
    longest_first = sorted(texts, key=lambda text: (-len(text), text))
    alternatives = "|".join(map(re.escape, longest_first)) or "(?!)"
    return re.compile(f"({alternatives})")
