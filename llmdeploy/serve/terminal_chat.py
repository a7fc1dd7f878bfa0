"""Chat mode: a conversation in the terminal, or one answer to a prompt from a pipe."""

import re
import sys
from contextlib import suppress

from llmdeploy.errors import InputError
from llmdeploy.llm.api import LLM
from llmdeploy.llm.messages import parse_chat
from llmdeploy.llm.options import Options
from llmdeploy.plans.plan import Plan
from llmdeploy.progress import log
from llmdeploy.serve.text_input import decode_input

# These are removed from a model's output, so that it cannot send commands to the terminal.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_UNDECODABLE_BYTE = re.compile("[\udc80-\udcff]")
_DIM = "\x1b[2m"
_RESET = "\x1b[0m"


def run_chat(plan: Plan) -> None:
    piped_prompt = None if sys.stdin.isatty() else _read_piped_prompt()
    with LLM(plan) as llm:
        log.info("Chatting with %s on %s", plan.name, llm.backend)
        if piped_prompt:
            _print_answer(llm, [{"role": "user", "content": piped_prompt}], answer_parts=[])
        else:
            _run_interactively(llm)


def _read_piped_prompt() -> str:
    prompt = decode_input(sys.stdin.buffer).read().strip()
    if not prompt:
        raise InputError("chat mode got no prompt on standard input")
    if _UNDECODABLE_BYTE.search(prompt):
        raise InputError("the prompt is not UTF-8 or UTF-16 text")
    return prompt


def _run_interactively(llm: LLM) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  (Importing it gives `input` line editing and history.)
    log.info("/clear starts over, Ctrl-C stops an answer, and Ctrl-D or /exit leaves.")
    history: list[dict[str, str]] = []
    with suppress(EOFError):
        while (line := input("> ").strip()) != "/exit":
            if line == "/clear":
                history = []
            elif line:
                messages = [*history, {"role": "user", "content": line}]
                answer_parts: list[str] = []
                try:
                    with suppress(KeyboardInterrupt):
                        _print_answer(llm, messages, answer_parts)
                    history = [*messages, {"role": "assistant", "content": "".join(answer_parts)}]
                except InputError as error:
                    log.warning("%s; /clear starts over", error)


def _print_answer(llm: LLM, messages: list[dict[str, str]], answer_parts: list[str]) -> None:
    """Streams the answer to stdout, and its reasoning to stderr if that is a terminal.

    The text is also appended to `answer_parts`, so that the caller has it even after Ctrl-C.
    """
    is_showing_reasoning = False
    try:
        for delta in llm.stream(llm.prompt_processor.encode_chat(parse_chat(messages)), Options()):
            answer_parts.append(delta.text)
            if delta.reasoning and sys.stderr.isatty():
                reasoning = _CONTROL_CHARACTERS.sub("", delta.reasoning)
                print(f"{_DIM}{reasoning}{_RESET}", end="", file=sys.stderr, flush=True)
                is_showing_reasoning = True
            if delta.text and is_showing_reasoning:
                is_showing_reasoning = False
                print("\n", file=sys.stderr)
            text = _CONTROL_CHARACTERS.sub("", delta.text) if sys.stdout.isatty() else delta.text
            print(text, end="", flush=True)
    finally:
        print()
    if delta.finish_reason == "length":
        log.warning(
            "The answer was cut off: the context of %d tokens is full.", llm.plan.capacity.context
        )
