"""Holds a model to a grammar, with llguidance."""

from __future__ import annotations

import json
import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from llmdeploy.errors import InputError
from llmdeploy.text.dialects import Json
from llmdeploy.text.grammar_trial import Specials, Vocabulary, compiled_size, unenforceable
from llmdeploy.text.tokenizer import Tokenizer

# Each answer's lexer makes states as it goes, and a request's running answers share this many.
_LEXER_STATES, _LEAST_LEXER_STATES = 250_000, 10_000


class Constraint(Protocol):
    """What the engine asks about the tokens that may come next."""

    def fill(self, masks: np.ndarray, draft: Sequence[int]) -> None: ...

    def accept(self, token: int) -> InputError | None: ...


class Matcher:
    """One answer's way through a grammar."""

    def __init__(self, compiled: LLMatcher, ends: set[int | None], size: int) -> None:
        self._compiled, self._ends = compiled, ends
        self.size = size  # bytes, which its forks share

    def fork(self) -> Matcher:
        """For another answer, from the start."""
        return Matcher(self._compiled, self._ends, self.size)

    @cached_property
    def _inner(self) -> LLMatcher:
        """Made at the first token, so that an answer that waits in the queue holds none."""
        return self._compiled.deep_copy()

    def fill(self, masks: np.ndarray, draft: Sequence[int]) -> None:
        """A mask for the next token, and for that after each token of a draft that could stand."""
        inner, taken = self._inner, 0
        for mask, token in zip(masks, [*draft, None], strict=True):
            inner.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
            if token is None or token in self._ends or not allows(mask, token):
                break
            taken += inner.consume_token(token)
        if taken:
            inner.rollback(taken)

    def accept(self, token: int) -> InputError | None:
        """A grammar can pass llguidance's limits halfway, and then the answer must fail."""
        if not self._inner.is_error() and (token in self._ends or self._inner.consume_token(token)):
            return None
        return unenforceable(self._inner.get_error())


def allows(mask: np.ndarray, token: int) -> bool:
    return bool(mask[token // 32] >> token % 32 & 1)


class Grammars:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._trie: LLTokenizer | None = None
        self._specials: Specials = ()
        self._building = threading.Lock()

    def matcher(self, grammars: list[Json], at_once: int = 1) -> Matcher:
        """The first of the grammars is the whole, and may refer to the others.

        `at_once` is how many forks of it may run at the same time.
        """
        text = json.dumps({"grammars": grammars})
        states = max(_LEXER_STATES // at_once, _LEAST_LEXER_STATES)
        limits = LLParserLimits(max_lexer_states=states, verbose_errors=False)
        with self._building:  # at the first use, since it takes a second for a large vocabulary
            self._trie = self._trie or self._build()
        size = compiled_size(text, self._vocabulary, self._specials)
        with self._building:  # one at a time, as each may take all that the trial allows
            inner = LLMatcher(self._trie, text, log_level=0, limits=limits)
        if not inner.is_error():
            inner.compute_bitmask()  # finds a grammar that allows nothing
        if problems := [inner.get_error()] if inner.is_error() else inner.get_grammar_warnings():
            raise unenforceable(problems[0])
        return Matcher(inner, self._tokenizer.turn_ends, size)

    def _build(self) -> LLTokenizer:
        tokenizer = self._tokenizer
        if not (ends := sorted(end for end in tokenizer.turn_ends if end is not None)):
            raise unenforceable("this model has no token that ends an answer")
        tokens = [tokenizer.token_bytes(i, True) or b"<unused>" for i in range(self._vocabulary)]
        special = [
            i
            for i in range(self._vocabulary)
            if i in tokenizer.reserved or not tokenizer.token_bytes(i)
        ]
        self._specials = tuple((i, tokens[i]) for i in (ends[0], *special))
        source = Vocabulary(
            tokens=tokens,
            special_token_ids=special,
            eos_token_id=ends[0],
            bos_token_id=None,
            encode=tokenizer.encode_plain,
        )
        return LLTokenizer(TokenizerWrapper(source), self._vocabulary, ends)
