"""Clients that share a server, beside llama-server with as large a cache; prints Markdown tables.

    python -m benchmarks.many_clients MODEL.gguf [--peer LLAMA_SERVER] [--only CASE ...]

Each case starts each server anew. Times are the client's, through /v1/chat/completions.
"""

import argparse
import json
import math
import pydoc_data.topics
import random
import statistics
import threading
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from http.client import HTTPException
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
    text: str = ""
    start_time: float = field(default_factory=time.monotonic)
    token_times: list[float] = field(default_factory=list)
    prompt_tokens: int = 0
    cached_tokens: int = 0

    @property
    def seconds_to_first_token(self):
        """Before that token, it is the wait so far."""
        return (self.token_times[0] if self.token_times else time.monotonic()) - self.start_time


def ask(server, messages, stop=None, answer=None, **fields):
    """Streams an answer, until it ends or the event `stop` is set."""
    body = {"messages": messages, "stream": True, "stream_options": {"include_usage": True}}
    request = urllib.request.Request(
        urljoin(server.url, "/v1/chat/completions"),
        json.dumps(body | {"temperature": 0} | fields).encode(),
        {"Content-Type": "application/json"},
    )
    answer = answer or Answer()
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


class Agent:
    """A conversation that grows. After every other turn comes a short request for a title."""

    def __init__(self, server, system_prompt, seed):
        self._server = server
        self._messages = [message("system", system_prompt)]
        self._rng = random.Random(seed)
        self.answers = []
        self.current = None  # the turn that is under way
        self.has_failed = False

    def run(self):
        """Goes on until the server fails a request, or is stopped."""
        try:
            for turn in count():
                self._messages.append(message("user", passage(self._server, self._rng, 100)))
                self.current = answer = Answer()
                ask(self._server, self._messages, answer=answer, grammar=ONE_SENTENCE)
                self.current = None
                if not answer.prompt_tokens:
                    break
                self.answers.append(answer)
                self._messages.append(message("assistant", answer.text))
                if turn % 2 == 0:
                    question = message("user", f"Give a title: {answer.text}")
                    ask(self._server, [question], grammar=TITLE)
        except OSError, HTTPException:
            pass
        self.current = None
        self.has_failed = True


def agents(server, minutes):
    """Conversations that share a system prompt of 2,000 tokens all start at once."""
    system_prompt = passage(server, random.Random(0), 2000)
    clients = [Agent(server, system_prompt, seed) for seed in range(1, NUM_AGENTS + 1)]
    for agent in clients:
        threading.Thread(target=agent.run, daemon=True).start()
    time.sleep(60 * minutes)
    completed = [answer for agent in clients for answer in agent.answers]
    under_way = [agent.current for agent in clients if agent.current]
    waits = [answer.seconds_to_first_token for answer in completed + under_way]
    pairs = [pair for agent in clients for pair in pairwise(agent.answers)]
    num_old_tokens = sum(before.prompt_tokens for before, _ in pairs)
    num_cached = sum(min(turn.cached_tokens, before.prompt_tokens) for before, turn in pairs)
    return {
        "Turns a minute": len(completed) / minutes,
        "Median first token, s": statistics.median(waits),
        "p95, s": statistics.quantiles(waits, n=20, method="inclusive")[-1],
        "Earlier prompts cached, %": 100 * num_cached / num_old_tokens if pairs else math.nan,
        "Failed conversations": sum(agent.has_failed for agent in clients),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--peer")
    parser.add_argument("--only", nargs="+", choices=["long", "agents"], default=["long", "agents"])
    parser.add_argument("--parallel", type=int, default=4, help="slots; both default to 4")
    parser.add_argument("--minutes", type=float, default=10, help="for the agents")
    args = parser.parse_args()
    model = args.model.absolute()
    sizes = {"context": CONTEXT, "cache_tokens": CACHE_TOKENS, "parallel": args.parallel}
    launchers = {"llmdeploy": partial(llmdeploy_server, model, **sizes)}
    if args.peer:
        flags = ["-c", CACHE_TOKENS, "-np", args.parallel, "--kv-unified", "--cache-ram", 0]
        launchers["llama.cpp"] = partial(llama_server, args.peer, model, *flags)
    cases = {"long": long_prompt, "agents": partial(agents, minutes=args.minutes)}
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
