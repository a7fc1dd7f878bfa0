"""Tries a client's grammar in a sandbox process before the server compiles it.

llguidance does not bound the time or memory that compiling takes: `multipleOf: 4000000000` alone
fills any machine's memory. The sandbox imports this module, so it must be quick to import.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial

import psutil
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from llguidance.gbnf_to_lark import gbnf_to_lark

from llmdeploy.errors import InputError
from llmdeploy.text.sandbox import Sandbox, SandboxError

# The id and the bytes of each token that a grammar may name. The first is the end-of-turn token.
SpecialTokens = tuple[tuple[int, bytes], ...]

# The process may keep little, because a grammar that reused freed memory would seem smaller.
_SANDBOX = Sandbox(max_retained_bytes=4 << 20)
_MIN_BYTES_PER_GRAMMAR_CHARACTER = 16
_LARK_START_RULE = re.compile(r"(?m)^[ \t]*start[ \t]*:(?!:=)")


@dataclass
class TokenizerAdapter:
    """A tokenizer with the attributes that llguidance's `TokenizerWrapper` reads."""

    tokens: list[bytes]
    special_token_ids: list[int]
    eos_token_id: int
    encode: Callable[[str], list[int]]
    bos_token_id: int | None = None

    def __call__(self, text: bytes) -> list[int]:
        return self.encode(text.decode())


def grammar_error(reason: str) -> InputError:
    return InputError(f"the grammar cannot be enforced: {reason.strip():.500}")


def measure_compiled_bytes(grammar: str, vocab_size: int, special_tokens: SpecialTokens) -> int:
    """Returns the memory that the compiled grammar holds, or raises if it exceeds the limits."""
    get_tokenizer = partial(_byte_tokenizer, vocab_size, special_tokens)
    try:
        return _SANDBOX.run(_compile_and_measure, grammar, get_tokenizer, warm_up=get_tokenizer)
    except SandboxError as error:
        raise grammar_error(str(error)) from None


def to_lark(grammar: str) -> str:
    """Converts a GBNF grammar to Lark, which llguidance reads. Lark is returned as it is."""
    if _LARK_START_RULE.search(grammar):
        return grammar
    try:
        return _SANDBOX.run(gbnf_to_lark, grammar)
    except SandboxError as error:
        raise InputError(f"the grammar is not valid GBNF: {error}") from None


def _compile_and_measure(grammar: str, get_tokenizer: Callable[[], LLTokenizer]) -> int:
    tokenizer = get_tokenizer()
    process = psutil.Process()
    rss_before = process.memory_info().rss
    matcher = LLMatcher(tokenizer, grammar, log_level=0)
    if not matcher.is_error():  # The server's own compilation reports any error.
        matcher.compute_bitmask()
    growth = process.memory_info().rss - rss_before
    return max(growth, _MIN_BYTES_PER_GRAMMAR_CHARACTER * len(grammar))


@lru_cache(maxsize=1)
def _byte_tokenizer(vocab_size: int, special_tokens: SpecialTokens) -> LLTokenizer:
    """A small stand-in for the model's tokenizer.

    The special tokens keep their ids, and a token for each byte follows the model's last id.
    """
    tokens = [b""] * vocab_size + [bytes([byte]) for byte in range(256)]
    for token_id, token_bytes in special_tokens:
        tokens[token_id] = token_bytes
    special_ids = [token_id for token_id, _ in special_tokens]
    adapter = TokenizerAdapter(
        tokens=tokens,
        special_token_ids=special_ids,
        eos_token_id=special_ids[0],
        encode=lambda text: [vocab_size + byte for byte in text.encode()],
    )
    return LLTokenizer(TokenizerWrapper(adapter))
