"""llama-server's own endpoints."""

from __future__ import annotations

from collections.abc import AsyncIterator, Sequence
from typing import Any

from pydantic import StrictInt

from llmdeploy.llm import LLM
from llmdeploy.serve.bodies import Body
from llmdeploy.serve.job import Choice, Job
from llmdeploy.serve.protocols.generation import logprob_entries
from llmdeploy.serve.protocols.openai import ChatCompletion, RawPrompts
from llmdeploy.text.chat import IMAGE
from llmdeploy.text.dialects import Json
from llmdeploy.text.marks import TEXT_MARK
from llmdeploy.text.reply import Piece


class NativeCompletion(RawPrompts):
    n_probs: int = 0
    return_tokens: bool = False

    def odds_wanted(self) -> int | None:
        return self.n_probs or None

    async def whole(self, job: Job) -> Any:
        await job.finish()
        results = [self._result(job, c, c.pieces) | self._ending(job, c) for c in job.choices]
        return results if len(results) > 1 else results[0]

    async def events(self, job: Job) -> AsyncIterator[Json]:
        async for choice, piece in job.pieces():
            yield self._result(job, choice, [piece])
            if piece.finish:
                yield self._result(job, choice, []) | self._ending(job, choice)

    def _result(self, job: Job, choice: Choice, pieces: Sequence[Piece]) -> Json:
        odds = logprob_entries(job.llm.tokenizer, pieces)
        return {
            "index": choice.index,
            "content": "".join(piece.text for piece in pieces),
            "tokens": [piece.token for piece in pieces if self.return_tokens or self.stream],
            "id_slot": choice.request.slot,
            "stop": False,
            "tokens_predicted": len(choice.pieces),
            "tokens_evaluated": len(choice.request.prompt),
        } | ({"completion_probabilities": odds} if odds else {})

    def _ending(self, job: Job, choice: Choice) -> Json:
        last, request = choice.pieces[-1], choice.request
        return {
            "stop": True,
            "model": job.llm.plan.name,
            "prompt": job.llm.tokenizer.decode(request.prompt, True),
            "generation_settings": request.sampling.model_dump()
            | {"n_predict": request.max_tokens},
            "has_new_line": "\n" in choice.text,
            "truncated": False,
            "stop_type": "word" if last.stop else "limit" if last.finish == "length" else "eos",
            "stopping_word": last.stop or "",
            "tokens_cached": request.cached,
            "timings": job.usage(choice).timings(),
        }


class _Tokenize(Body):
    content: str = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class _Detokenize(Body):
    tokens: list[StrictInt] = []


def tokenize(llm: LLM, data: Json) -> Json:
    body, tokenizer = _Tokenize.model_validate(data), llm.tokenizer
    text = body.content if body.parse_special else tokenizer.as_text(body.content)
    ids = tokenizer.encode_prompt(text) if body.add_special else tokenizer.encode(text)

    def piece(token: int) -> str | list[int]:
        data = tokenizer.token_bytes(token, True)
        return text if (text := data.decode(errors="replace")).encode() == data else list(data)

    return {"tokens": [{"id": i, "piece": piece(i)} for i in ids] if body.with_pieces else ids}


def detokenize(llm: LLM, data: Json) -> Json:
    ids = llm.prompter.known(_Detokenize.model_validate(data).tokens)
    return {"content": llm.tokenizer.decode(ids, True)}


def apply_template(llm: LLM, data: Json) -> Json:
    text, _ = llm.prompter.render(ChatCompletion.model_validate(data).chat())
    return {"prompt": IMAGE.sub("<__media__>", text.replace(TEXT_MARK, ""))}


def properties(llm: LLM) -> Json:
    plan, tokenizer = llm.plan, llm.tokenizer
    defaults = {"n_ctx": plan.capacity.context, "params": plan.serving.sampling.model_dump()}
    ends = {"bos_token": tokenizer.bos, "eos_token": tokenizer.eos}
    return {name: tokenizer.decode([] if i is None else [i], True) for name, i in ends.items()} | {
        "default_generation_settings": defaults,
        "total_slots": plan.capacity.parallel,
        "model_alias": plan.name,
        "model_path": plan.source.file or plan.name,
        "modalities": {"vision": bool(plan.projector), "audio": False},
        "chat_template": tokenizer.template,
        "build_info": f"llmdeploy on {llm.backend}",
    }
