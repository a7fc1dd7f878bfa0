"""Structured output: llguidance turns a grammar into a bitmask of the tokens allowed next."""

import json
import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from llmdeploy.errors import InputError
from llmdeploy.text.grammar_sandbox import (
    SpecialTokens,
    TokenizerAdapter,
    grammar_error,
    measure_compiled_bytes,
)
from llmdeploy.text.json_values import Json
from llmdeploy.text.tokenizer import Tokenizer

# A sequence's lexer builds states as it goes. The running sequences of a request share this many,
# but each gets at least the minimum.
_LEXER_STATES_PER_REQUEST = 250_000
_MIN_LEXER_STATES = 10_000


class TokenConstraint(Protocol):
    """What the engine asks about the tokens that may come next in a sequence."""

    def fill_bitmasks(self, masks: np.ndarray, draft: Sequence[int]) -> None:
        """Writes a bitmask for the next token, and one for the token after each draft token."""

    def accept_token(self, token: int) -> InputError | None:
        """Advances past a sampled token. Returns an error if the sequence cannot go on."""


class GrammarMatcher:
    """Tracks one sequence's position in a compiled grammar. It is a `TokenConstraint`."""

    def __init__(self, compiled: LLMatcher, end_of_turn_ids: set[int], size: int) -> None:
        self._compiled = compiled
        self._end_of_turn_ids = end_of_turn_ids
        self.compiled_bytes = size  # the compiled grammar's bytes, which all forks share

    def fork(self) -> GrammarMatcher:
        """Returns a matcher for another sequence, at the start of the same grammar."""
        return GrammarMatcher(self._compiled, self._end_of_turn_ids, self.compiled_bytes)

    @cached_property
    def _state(self) -> LLMatcher:
        """The copy is made at the first token, so a sequence in the queue holds no memory."""
        return self._compiled.deep_copy()

    def fill_bitmasks(self, masks: np.ndarray, draft: Sequence[int]) -> None:
        """The rows after a draft token that ends the turn or breaks the grammar are not written."""
        state = self._state
        num_consumed = 0
        for mask, token in zip(masks, [*draft, None], strict=True):
            state.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
            if token is None or token in self._end_of_turn_ids or not is_token_allowed(mask, token):
                break
            if state.consume_token(token):
                num_consumed += 1
        if num_consumed:
            state.rollback(num_consumed)

    def accept_token(self, token: int) -> InputError | None:
        """A grammar can exceed llguidance's limits halfway, and then the request must fail."""
        state = self._state
        if not state.is_error() and (token in self._end_of_turn_ids or state.consume_token(token)):
            return None
        return grammar_error(state.get_error())


def is_token_allowed(mask: np.ndarray, token: int) -> bool:
    """Whether the token's bit is set in a bitmask of 32-bit words."""
    return bool((mask[token // 32] >> (token % 32)) & 1)


class GrammarCompiler:
    """Compiles grammars for one model's vocabulary. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        # These two are built at the first use, which takes a second for a large vocabulary.
        self._token_trie: LLTokenizer | None = None
        self._special_tokens: SpecialTokens = ()
        self._lock = threading.Lock()

    def compile(self, grammars: list[Json], num_concurrent: int = 1) -> GrammarMatcher:
        """The first of `grammars` describes the whole output, and may refer to the others.

        `num_concurrent` is how many forks of the result may run at the same time.
        """
        source = json.dumps({"grammars": grammars})
        max_states = max(_LEXER_STATES_PER_REQUEST // num_concurrent, _MIN_LEXER_STATES)
        limits = LLParserLimits(max_lexer_states=max_states, verbose_errors=False)
        with self._lock:
            if self._token_trie is None:
                self._token_trie = self._build_token_trie()
        num_bytes = measure_compiled_bytes(source, self._vocab_size, self._special_tokens)
        # One grammar compiles at a time, because each may take all that the sandbox allows.
        with self._lock:
            compiled = LLMatcher(self._token_trie, source, log_level=0, limits=limits)
        if not compiled.is_error():
            compiled.compute_bitmask()  # This fails for a grammar that allows nothing.
        if compiled.is_error():
            raise grammar_error(compiled.get_error())
        if warnings := compiled.get_grammar_warnings():
            raise grammar_error(warnings[0])
        return GrammarMatcher(compiled, self._tokenizer.end_of_turn_ids, num_bytes)

    def _build_token_trie(self) -> LLTokenizer:
        tokenizer = self._tokenizer
        end_ids = sorted(tokenizer.end_of_turn_ids)
        if not end_ids:
            raise grammar_error("this model has no token that ends an answer")
        all_ids = range(self._vocab_size)
        tokens = [tokenizer.token_bytes(i, show_control=True) or b"<unused>" for i in all_ids]
        special_ids = [
            i for i in all_ids if i in tokenizer.reserved_ids or not tokenizer.token_bytes(i)
        ]
        self._special_tokens = tuple((i, tokens[i]) for i in (end_ids[0], *special_ids))
        adapter = TokenizerAdapter(
            tokens=tokens,
            special_token_ids=special_ids,
            eos_token_id=end_ids[0],
            encode=tokenizer.encode_ordinary,
        )
        return LLTokenizer(TokenizerWrapper(adapter), self._vocab_size, end_ids)
