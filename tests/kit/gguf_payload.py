"""What fills a fixture: a small byte-level BPE vocabulary and random tensor data."""

import math
import zlib
from collections.abc import Iterator
from functools import cache

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Q
from gguf import TokenType

from tests.kit.gguf_archs import Tensor

WORDS = [
    "the",
    "of",
    "and",
    "to",
    "in",
    "is",
    "it",
    "that",
    "for",
    "on",
    "with",
    "as",
    "was",
    "at",
    "by",
    "an",
    "be",
    "this",
    "from",
    "or",
    "are",
    "not",
    "you",
    "we",
    "one",
    "all",
    "can",
    "what",
    "model",
    "token",
    "hello",
    "world",
    "user",
    "system",
]
CONTROL = ("<|begin_of_text|>", "<|endoftext|>", "<|im_start|>", "<|im_end|>")
USER_DEFINED = ("<think>", "</think>", "<tool_call>", "</tool_call>")
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
CHUNK_BYTES = 1 << 24

# Byte offset of a block's f16 scale and, where an f16 minimum follows it, the
# minimum-to-scale ratio that centres uniformly random codes on zero.
SCALE_FIELDS: dict[Q, tuple[int, float | None]] = {
    Q.Q8_0: (0, None),
    Q.Q3_K: (108, None),
    Q.Q4_K: (0, 7.5),
    Q.Q5_K: (0, 15.5),
    Q.Q6_K: (208, None),
}


def _byte_symbols() -> list[str]:
    """GPT-2's visible stand-in for each byte."""
    visible = {*range(33, 127), *range(161, 173), *range(174, 256)}
    spare = iter(range(256, 512))
    return [chr(byte if byte in visible else next(spare)) for byte in range(256)]


def add_tokenizer(writer: gguf.GGUFWriter, size: int, pre: str, add_bos: bool) -> np.ndarray:
    """Write a vocabulary of `size` tokens and return a mask of those that are plain ASCII text.

    Ids 0-255 are the bytes. Merged words, special tokens and unreachable filler words follow.
    """
    tokens = _byte_symbols()
    space = tokens[ord(" ")]
    merges = []
    for word in (space + word for word in WORDS):
        for end in range(2, len(word) + 1):
            if word[:end] not in tokens:
                tokens.append(word[:end])
                merges.append(f"{word[: end - 1]} {word[end - 1]}")
    types = [TokenType.NORMAL] * len(tokens)
    types += [TokenType.CONTROL] * len(CONTROL) + [TokenType.USER_DEFINED] * len(USER_DEFINED)
    tokens += CONTROL + USER_DEFINED
    tokens += [f"{space}w{i}" for i in range(len(tokens), size)]
    types += [TokenType.NORMAL] * (size - len(types))

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_types([int(kind) for kind in types])
    writer.add_token_merges(merges)
    writer.add_bos_token_id(tokens.index("<|begin_of_text|>"))
    writer.add_eos_token_id(tokens.index("<|im_end|>"))
    writer.add_add_bos_token(add_bos)
    writer.add_chat_template(CHAT_TEMPLATE)

    ids = np.arange(size)
    return (np.array(types) == TokenType.NORMAL) & ((ids > 255) | ((ids >= 32) & (ids < 127)))


def tensor_rng(seed: int, name: str) -> np.random.Generator:
    """One stream per tensor, so changing the tensor list leaves other tensors as they were."""
    return np.random.default_rng([seed, zlib.crc32(name.encode())])


def random_floats(tensor: Tensor, rng: np.random.Generator) -> np.ndarray:
    """Gaussian for matrices; uniform otherwise, which keeps norms and decay rates one-signed."""
    if tensor.values is not None:
        return tensor.values.astype(np.float32)
    if tensor.quantizable:
        unit = rng.standard_normal(tensor.shape, dtype=np.float32)
    else:
        unit = (rng.random(tensor.shape, dtype=np.float32) - 0.5) * math.sqrt(12)
    return tensor.mean + tensor.std * unit


def _blocks(kind: Q, scales: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Blocks of random bits, one per scale. Only the float fields can be invalid, so set those."""
    count, width = len(scales), gguf.GGML_QUANT_SIZES[kind][1]
    words = rng.bit_generator.random_raw(-(-count * width // 8))
    blocks = words.view(np.uint8)[: count * width].reshape(count, width)
    if kind == Q.MXFP4:
        blocks[:, 0] = np.rint(np.log2(scales)) + 127
        return blocks
    offset, min_ratio = SCALE_FIELDS[kind]
    halves = blocks.view(np.float16)
    halves[:, offset // 2] = scales
    if min_ratio is not None:
        halves[:, offset // 2 + 1] = scales * min_ratio
    return blocks


@cache
def _unit_rms(kind: Q) -> float:
    blocks = _blocks(kind, np.ones(1024, np.float32), np.random.default_rng(0))
    return float(np.sqrt(np.mean(gguf.dequantize(blocks, kind) ** 2)))


def random_blocks(tensor: Tensor, kind: Q, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield chunks of valid quantized blocks whose values have about the tensor's deviation."""
    block, width = gguf.GGML_QUANT_SIZES[kind]
    total, step = math.prod(tensor.shape) // block, CHUNK_BYTES // width
    scale = tensor.std / _unit_rms(kind)
    for start in range(0, total, step):
        jitter = 0.6 + 0.8 * rng.random(min(step, total - start), dtype=np.float32)
        yield _blocks(kind, scale * jitter, rng)
