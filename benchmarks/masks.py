"""The time of a grammar's mask for each token of a JSON answer.

python -m benchmarks.masks VOCABULARY.gguf
"""

import json
import random
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.serving import PEOPLE
from llmdeploy.checkpoint.source import locate
from llmdeploy.engine.sampling_metadata import mask_words
from llmdeploy.text.prompting import Prompt, Prompter
from llmdeploy.text.reply_grammar import Format

if __name__ == "__main__":
    header = locate(str(Path(sys.argv[1]).absolute()), None, None).header()
    size, rng = len(header.metadata["tokenizer.ggml.tokens"]), random.Random(0)
    prompter, words = Prompter(header, size, 1 << 20), __doc__.split()
    people = [
        {"name": rng.choice(words), "age": rng.randrange(90), "job": " ".join(rng.sample(words, 3))}
        for _ in range(50)
    ]
    matcher, times = prompter.matcher(Prompt([]), Format(PEOPLE, None, None)), []
    mask = np.zeros((1, mask_words(size)), np.int32)
    for token in prompter.tokenizer.encode(json.dumps(people, indent=1)):
        start = time.perf_counter()
        matcher.fill(mask, [])
        assert not matcher.accept(token)
        times.append(1e3 * (time.perf_counter() - start))
    median, slow = np.percentile(times, [50, 99])
    print(f"{size:,} tokens: median {median:.3f} ms, 99th percentile {slow:.3f} ms")
