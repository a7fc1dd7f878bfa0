"""llama-server's own endpoints."""

from __future__ import annotations

from array import array
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

from pydantic import AliasChoices, Field, StrictInt

from llmdeploy.errors import InputError
from llmdeploy.llm.api import LLM
from llmdeploy.serve.bodies import MAX_BODY_BYTES, Body, Many, names
from llmdeploy.serve.job import Choice, Job
from llmdeploy.serve.protocols.generation import logprob_entries
from llmdeploy.serve.protocols.openai import ChatCompletion, RawPrompts
from llmdeploy.serve.writing import LazyList, RawJson
from llmdeploy.text.chat import IMAGE
from llmdeploy.text.dialects import Json
from llmdeploy.text.marks import TEXT_MARK
from llmdeploy.text.reply import ReplyDelta

_IDS_AT_ONCE = 1 << 14


class NativeCompletion(RawPrompts):
    ignored = RawPrompts.ignored | names("stream_options")  # the last event always has the counts

    n_probs: int = Field(0, validation_alias=AliasChoices("n_probs", "logprobs"))
    return_tokens: bool = False
    timings_per_token: bool = False

    def odds_wanted(self) -> int | None:
        return self.n_probs or None

    async def answer(self, job: Job) -> Any:
        await job.finish()

        def result(choice: Choice) -> Json:
            return self._result(job, choice, choice.pieces) | self._ending(job, choice)

        if len(job.choices) == 1:
            return result(job.choices[0])
        return LazyList(lambda: map(result, job.choices))

    async def events(self, job: Job) -> AsyncIterator[Json]:
        async for choice, piece in job.pieces():
            event = self._result(job, choice, [piece])
            if self.timings_per_token:
                event["timings"] = job.usage(choice).timings()
            yield event
            if piece.finish:
                yield self._result(job, choice, []) | self._ending(job, choice)

    def _result(self, job: Job, choice: Choice, pieces: Sequence[ReplyDelta]) -> Json:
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
    ignored = names("model")

    content: str = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class _Detokenize(Body):
    ignored = names("model")

    tokens: Many[StrictInt] = []


def tokenize(llm: LLM, data: Json) -> Json:
    body, tokenizer = _Tokenize.model_validate(data), llm.tokenizer
    text = llm.prompter.tokenizable(body.content)
    text = text if body.parse_special else tokenizer.as_text(text)
    ids = array("i", tokenizer.encode_prompt(text) if body.add_special else tokenizer.encode(text))

    def piece(token: int) -> str | list[int]:
        data = tokenizer.token_bytes(token, True)
        return text if (text := data.decode(errors="replace")).encode() == data else list(data)

    if body.with_pieces:
        return {"tokens": LazyList(lambda: ({"id": i, "piece": piece(i)} for i in ids))}
    return {"tokens": RawJson(f"[{','.join(_written(ids))}]")}


def _written(ids: array[int]) -> Iterator[str]:
    for start in range(0, len(ids), _IDS_AT_ONCE):
        yield ",".join(map(str, ids[start : start + _IDS_AT_ONCE]))


def detokenize(llm: LLM, data: Json) -> Json:
    ids = llm.prompter.known(_Detokenize.model_validate(data).tokens)
    spellings = llm.tokenizer.spellings
    if sum(len(spellings[i]) for i in ids if i < len(spellings)) > MAX_BODY_BYTES:
        raise InputError(f"the text would be larger than {MAX_BODY_BYTES >> 20} MiB")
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
