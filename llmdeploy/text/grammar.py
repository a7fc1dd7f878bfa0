"""Holds a model to a grammar, with llguidance."""

from __future__ import annotations

import json
import threading
from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from llmdeploy.errors import InputError
from llmdeploy.text.dialects import Json
from llmdeploy.text.tokenizer import Tokenizer

_LIMITS = LLParserLimits(verbose_errors=False)


class Matcher:
    """One answer's way through a grammar."""

    def __init__(self, inner: LLMatcher, ends: set[int | None]) -> None:
        self._inner, self._ends = inner, ends

    def fill(self, masks: np.ndarray, draft: Sequence[int]) -> None:
        """A mask for the next token, and for that after each token of a draft that could stand."""
        inner, taken = self._inner, 0
        for mask, token in zip(masks, [*draft, None], strict=True):
            inner.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
            if token is None or token in self._ends or not mask[token // 32] >> token % 32 & 1:
                break
            taken += inner.consume_token(token)
        if taken:
            inner.rollback(taken)

    def accept(self, token: int) -> InputError | None:
        """A grammar can pass llguidance's limits halfway, and then the answer must fail."""
        if not self._inner.is_error() and (token in self._ends or self._inner.consume_token(token)):
            return None
        return _unenforceable(self._inner.get_error())


class Grammars:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._trie: LLTokenizer | None = None
        self._building = threading.Lock()

    def matcher(self, grammars: list[Json]) -> Matcher:
        """The first of the grammars is the whole, and may refer to the others."""
        with self._building:  # at the first use, since it takes a second for a large vocabulary
            self._trie = self._trie or self._build()
        inner = LLMatcher(
            self._trie, json.dumps({"grammars": grammars}), log_level=0, limits=_LIMITS
        )
        if not inner.is_error():
            inner.compute_bitmask()  # finds a grammar that allows nothing
        if problems := [inner.get_error()] if inner.is_error() else inner.get_grammar_warnings():
            raise _unenforceable(problems[0])
        return Matcher(inner, self._tokenizer.turn_ends)

    def _build(self) -> LLTokenizer:
        tokenizer = self._tokenizer
        if not (ends := sorted(end for end in tokenizer.turn_ends if end is not None)):
            raise _unenforceable("this model has no token that ends an answer")
        tokens = [tokenizer.token_bytes(i, True) or b"<unused>" for i in range(self._vocabulary)]
        special = [
            i
            for i in range(self._vocabulary)
            if i in tokenizer.reserved or not tokenizer.token_bytes(i)
        ]
        source = _Source(
            tokens=tokens,
            special_token_ids=special,
            eos_token_id=ends[0],
            bos_token_id=None,
            encode=tokenizer.encode_plain,
        )
        return LLTokenizer(TokenizerWrapper(source), self._vocabulary, ends)


class _Source(SimpleNamespace):
    def __call__(self, text: bytes) -> list[int]:
        return self.encode(text.decode())


def _unenforceable(reason: str) -> InputError:
    return InputError(f"the grammar cannot be enforced: {reason.strip():.500}")
