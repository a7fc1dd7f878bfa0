"""Chat mode: a conversation in the terminal, or one answer to a prompt from a pipe."""

from __future__ import annotations

import re
import sys
from contextlib import suppress

from llmdeploy.errors import InputError
from llmdeploy.llm.api import LLM
from llmdeploy.llm.messages import read_chat
from llmdeploy.llm.options import Options
from llmdeploy.plans.plan import Plan
from llmdeploy.progress import log
from llmdeploy.serve.standard_input import text_input

_TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def run_chat(plan: Plan) -> None:
    piped = None if sys.stdin.isatty() else text_input().read().strip()
    if piped == "":
        raise InputError("chat mode got no prompt on standard input")
    if piped and re.search("[\udc80-\udcff]", piped):
        raise InputError("the prompt is not UTF-8 or UTF-16 text")
    with LLM(plan) as llm:
        log.info("Chatting with %s on %s", plan.name, llm.backend)
        if piped:
            _answer(llm, [{"role": "user", "content": piped}], [])
        else:
            _converse(llm)


def _converse(llm: LLM) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` line editing and history)
    log.info("/clear starts over, Ctrl-C stops an answer, and Ctrl-D or /exit leaves.")
    messages: list[dict[str, str]] = []
    with suppress(EOFError):
        while (line := input("> ").strip()) != "/exit":
            if line == "/clear":
                messages = []
            elif line:
                asked, said = [*messages, {"role": "user", "content": line}], list[str]()
                try:
                    with suppress(KeyboardInterrupt):
                        _answer(llm, asked, said)
                    messages = [*asked, {"role": "assistant", "content": "".join(said)}]
                except InputError as error:
                    log.warning("%s; /clear starts over", error)


def _answer(llm: LLM, messages: list[dict[str, str]], said: list[str]) -> None:
    thinking = False
    try:
        for piece in llm.pieces(llm.prompter.of_chat(read_chat(messages)), Options()):
            said.append(piece.text)
            if piece.reasoning and sys.stderr.isatty():
                thought = _TERMINAL_CONTROLS.sub("", piece.reasoning)
                print(f"\x1b[2m{thought}\x1b[0m", end="", file=sys.stderr, flush=True)
                thinking = True
            if piece.text and thinking:
                thinking = False
                print("\n", file=sys.stderr)
            shown = _TERMINAL_CONTROLS.sub("", piece.text) if sys.stdout.isatty() else piece.text
            print(shown, end="", flush=True)
    finally:
        print()
    if piece.finish == "length":
        log.warning(
            "The answer was cut off: the context of %d tokens is full.", llm.plan.capacity.context
        )
