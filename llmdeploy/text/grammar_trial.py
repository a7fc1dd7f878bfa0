"""Compiles a grammar in a worker process first, since llguidance does not bound what that takes.

`multipleOf: 4000000000` alone fills any machine's memory.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import lru_cache, partial
from types import SimpleNamespace

import psutil
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from llguidance.gbnf_to_lark import gbnf_to_lark

from llmdeploy.errors import InputError
from llmdeploy.text.worker import Worker, WorkFailed

Specials = tuple[tuple[int, bytes], ...]  # the tokens that a grammar may name
# Little is kept, since freed memory that the next grammar reuses would hide its size.
_WORKER = Worker(kept_bytes=4 << 20)
_LEAST_BYTES_FOR_EACH_CHARACTER = 16


class Vocabulary(SimpleNamespace):
    """What `TokenizerWrapper` reads."""

    encode: Callable[[str], list[int]]

    def __call__(self, text: bytes) -> list[int]:
        return self.encode(text.decode())


def unenforceable(reason: str) -> InputError:
    return InputError(f"the grammar cannot be enforced: {reason.strip():.500}")


def compiled_size(grammar: str, vocabulary: int, specials: Specials) -> int:
    """The bytes that the compiled grammar holds."""
    stand_in = partial(_stand_in, vocabulary, specials)
    try:
        return _WORKER.run(_compile, grammar, stand_in, warm_up=stand_in)
    except WorkFailed as error:
        raise unenforceable(str(error)) from None


def as_lark(grammar: str) -> str:
    if re.search(r"(?m)^[ \t]*start[ \t]*:(?!:=)", grammar):
        return grammar
    try:
        return _WORKER.run(gbnf_to_lark, grammar)
    except WorkFailed as error:
        raise InputError(f"the grammar is not valid GBNF: {error}") from None


def _compile(grammar: str, stand_in: Callable[[], LLTokenizer]) -> int:
    tokenizer, process = stand_in(), psutil.Process()
    before = process.memory_info().rss
    matcher = LLMatcher(tokenizer, grammar, log_level=0)
    if not matcher.is_error():  # the real compilation reports errors
        matcher.compute_bitmask()
    return max(process.memory_info().rss - before, _LEAST_BYTES_FOR_EACH_CHARACTER * len(grammar))


@lru_cache(maxsize=1)
def _stand_in(vocabulary: int, specials: Specials) -> LLTokenizer:
    """The model's special tokens at their own ids, and after all of its ids one for each byte."""
    tokens = [b""] * vocabulary + [bytes([byte]) for byte in range(256)]
    for token, spelling in specials:
        tokens[token] = spelling
    source = Vocabulary(
        tokens=tokens,
        special_token_ids=[token for token, _ in specials],
        eos_token_id=specials[0][0],
        bos_token_id=None,
        encode=lambda text: [vocabulary + byte for byte in text.encode()],
    )
    return LLTokenizer(TokenizerWrapper(source))
