"""Clients that share a server, beside llama-server with as large a cache; prints Markdown tables.

    python -m benchmarks.many_clients MODEL.gguf [--peer LLAMA_SERVER] [--only CASE ...]

Each case starts each server anew. Times are the client's, through /v1/chat/completions.
"""

import argparse
import json
import pydoc_data.topics
import random
import statistics
import threading
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import count, pairwise
from pathlib import Path
from urllib.parse import urljoin

from benchmarks.markdown import print_header, print_row
from benchmarks.servers import llama_server, llmdeploy_server
from tests.kit.processes import raw

CONTEXT = 8192
CACHE_TOKENS = 2 * CONTEXT
NUM_AGENTS = 16
WORDS = " ".join(pydoc_data.topics.topics.values()).split()
# Without max_tokens, this ends each answer after about as many tokens on every server.
ONE_SENTENCE = 'root ::= [A-Za-z]{2,9} (" " [A-Za-z]{2,9}){19} "."'
TITLE = 'root ::= [A-Za-z]{2,9} (" " [A-Za-z]{2,9}){3}'


@dataclass
class Answer:
    text: str
    start_time: float
    token_times: list[float]
    prompt_tokens: int
    cached_tokens: int

    @property
    def seconds_to_first_token(self):
        return self.token_times[0] - self.start_time


def ask(server, messages, stop=None, **fields):
    """Streams an answer, until it ends or the event `stop` is set."""
    body = {"messages": messages, "stream": True, "stream_options": {"include_usage": True}}
    request = urllib.request.Request(
        urljoin(server.url, "/v1/chat/completions"),
        json.dumps(body | {"temperature": 0} | fields).encode(),
        {"Content-Type": "application/json"},
    )
    answer = Answer("", time.monotonic(), [], 0, 0)
    with urllib.request.urlopen(request) as response:
        for line in response:
            if stop and stop.is_set():
                break
            if not line.startswith(b"data: {"):
                continue
            event = json.loads(line.removeprefix(b"data: "))
            if "error" in event:
                raise urllib.error.URLError(event["error"])
            if event["choices"] and (text := event["choices"][0]["delta"].get("content")):
                answer.text += text
                answer.token_times.append(time.monotonic())
            if usage := event.get("usage"):
                answer.prompt_tokens = usage["prompt_tokens"]
                answer.cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
    return answer


def passage(server, rng, num_tokens):
    """Returns about so many tokens of English."""
    start = rng.randrange(len(WORDS) - num_tokens)

    def first_words(num_words):
        return " ".join(WORDS[start : start + num_words])

    num_words = num_tokens
    for _ in range(3):
        _, response = raw(server, "POST", "/tokenize", {"content": first_words(num_words)})
        num_words = round(num_words * num_tokens / len(response["tokens"]))
    return first_words(num_words)


def message(role, content):
    return {"role": role, "content": content}


def long_prompt(server):
    """A stream runs, a 7,000-token prompt arrives, and five short requests follow it."""
    text = passage(server, random.Random(0), 7000)
    ask_long = partial(ask, server, max_tokens=2, ignore_eos=True, cache_prompt=False)
    alone = ask_long([message("user", f"One. {text}")])
    stop = threading.Event()
    with ThreadPoolExecutor(7) as clients:
        story = [message("user", "Tell me a very long story.")]
        stream = clients.submit(ask, server, story, stop, ignore_eos=True)
        time.sleep(1)
        long = clients.submit(ask_long, [message("user", f"Two. {text}")])
        shorts = []
        for number in range(5):
            time.sleep(alone.seconds_to_first_token / 6)
            question = [message("user", f"Count to {number + 2}.")]
            shorts.append(clients.submit(ask, server, question, max_tokens=4))
        long_seconds = long.result().seconds_to_first_token
        stop.set()
    return {
        "Long prompt alone, s": alone.seconds_to_first_token,
        "Among the others, s": long_seconds,
        "Slowest short request, s": max(short.result().seconds_to_first_token for short in shorts),
        "Longest gap in the stream, s": max(
            b - a for a, b in pairwise(stream.result().token_times)
        ),
    }


def converse(server, system_prompt, rng, is_over):
    """Yields each turn's answer. After every other turn comes a short request for a title."""
    messages = [message("system", system_prompt)]
    for turn in count():
        if is_over(turn):
            return
        messages.append(message("user", passage(server, rng, 100)))
        answer = ask(server, messages, grammar=ONE_SENTENCE)
        messages.append(message("assistant", answer.text))
        yield answer
        if turn % 2 == 0:
            ask(server, [message("user", f"Give a title: {answer.text}")], grammar=TITLE)


def agents(server, num_turns):
    """Conversations that share a system prompt of 2,000 tokens all start at once."""
    system_prompt = passage(server, random.Random(0), 2000)

    def run_agent(seed):
        answers = []
        try:
            rng = random.Random(seed)
            answers.extend(converse(server, system_prompt, rng, lambda turn: turn == num_turns))
        except urllib.error.URLError as error:
            print(f"a conversation ended after {len(answers)} turns: {error}")
        return answers

    start = time.monotonic()
    with ThreadPoolExecutor(NUM_AGENTS) as clients:
        conversations = list(clients.map(run_agent, range(1, NUM_AGENTS + 1)))
    minutes = (time.monotonic() - start) / 60
    waits = [answer.seconds_to_first_token for answers in conversations for answer in answers]
    pairs = [pair for answers in conversations for pair in pairwise(answers)]
    return {
        "Turns": len(waits),
        "Turns a minute": len(waits) / minutes,
        "Median first token, s": statistics.median(waits),
        "p95, s": statistics.quantiles(waits, n=20)[-1],
        "Least of the last prompt cached, %": min(
            100 * min(1, turn.cached_tokens / before.prompt_tokens) for before, turn in pairs
        ),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--peer")
    parser.add_argument("--only", nargs="+", choices=["long", "agents"], default=["long", "agents"])
    parser.add_argument("--parallel", type=int, default=4, help="slots; both default to 4")
    parser.add_argument("--turns", type=int, default=5)
    args = parser.parse_args()
    model = args.model.absolute()
    sizes = {"context": CONTEXT, "cache_tokens": CACHE_TOKENS, "parallel": args.parallel}
    launchers = {"llmdeploy": partial(llmdeploy_server, model, **sizes)}
    if args.peer:
        flags = ["-c", CACHE_TOKENS, "-np", args.parallel, "--kv-unified", "--cache-ram", 0]
        launchers["llama.cpp"] = partial(llama_server, args.peer, model, *flags)
    cases = {"long": long_prompt, "agents": partial(agents, num_turns=args.turns)}
    for case in args.only:
        for number, (name, launch) in enumerate(launchers.items()):
            with launch() as server:
                figures = cases[case](server)
            if not number:
                print_header("Server", *figures)
            print_row(name, *(f"{value:.3g}" for value in figures.values()))
        print()


if __name__ == "__main__":
    main()
