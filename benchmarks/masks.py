"""The time of a grammar's mask for each token of a JSON answer.

python -m benchmarks.masks VOCABULARY.gguf
"""

import json
import random
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.serving import PEOPLE_SCHEMA
from llmdeploy.checkpoint.source import locate_source
from llmdeploy.runner.sampling_metadata import mask_words
from llmdeploy.text.prompt_processor import Prompt, PromptProcessor
from llmdeploy.text.reply_grammar import StructuredOutput

CONTEXT = 1 << 20


def make_answer():
    """Returns JSON that fits the schema, with this module's docstring as a source of words."""
    rng = random.Random(0)
    words = __doc__.split()
    people = [
        {"name": rng.choice(words), "age": rng.randrange(90), "job": " ".join(rng.sample(words, 3))}
        for _ in range(50)
    ]
    return json.dumps(people, indent=1)


def main(path):
    header = locate_source(str(Path(path).absolute()), None, None).header()
    vocab_size = len(header.metadata["tokenizer.ggml.tokens"])
    prompt_processor = PromptProcessor(header, vocab_size, CONTEXT)
    matcher = prompt_processor.compile_grammar(
        Prompt([]), StructuredOutput(PEOPLE_SCHEMA, None, None)
    )
    mask = np.zeros((1, mask_words(vocab_size)), np.int32)
    milliseconds = []
    for token in prompt_processor.tokenizer.encode(make_answer()):
        start = time.perf_counter()
        matcher.fill_bitmasks(mask, [])
        error = matcher.accept_token(token)
        milliseconds.append(1e3 * (time.perf_counter() - start))
        assert not error, error
    median, p99 = np.percentile(milliseconds, [50, 99])
    print(f"{vocab_size:,} tokens: median {median:.3f} ms, 99th percentile {p99:.3f} ms")


if __name__ == "__main__":
    main(sys.argv[1])
