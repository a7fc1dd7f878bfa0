"""llama-server's own endpoints: /completion, /tokenize, /detokenize, /apply-template and /props."""

from array import array
from collections.abc import AsyncIterator, Sequence
from typing import Any

from pydantic import AliasChoices, Field, StrictInt

from llmdeploy.errors import InputError
from llmdeploy.llm.api import LLM
from llmdeploy.llm.request_model import FailFastList, RequestModel
from llmdeploy.serve.job import Choice, Job
from llmdeploy.serve.json_body import MAX_BODY_BYTES
from llmdeploy.serve.protocols.base_request import RawPromptRequest
from llmdeploy.serve.protocols.logprobs import logprob_entries
from llmdeploy.serve.protocols.openai_chat import ChatCompletionRequest
from llmdeploy.serve.response_writer import LazyList, RawJson
from llmdeploy.text.chat import IMAGE_PATTERN
from llmdeploy.text.control_tokens import ESCAPE_MARK
from llmdeploy.text.detokenizer import ReplyDelta
from llmdeploy.text.json_values import Json

_IDS_PER_CHUNK = 1 << 14
_MEDIA_MARKER = "<__media__>"  # llama-server's placeholder for an image


class LlamaCompletionRequest(RawPromptRequest):
    # The last event always has the token counts, so `stream_options` adds nothing.
    ignored_keys = RawPromptRequest.ignored_keys | {"stream_options"}

    n_probs: int = Field(0, validation_alias=AliasChoices("n_probs", "logprobs"))
    return_tokens: bool = False
    timings_per_token: bool = False

    def num_top_logprobs(self) -> int | None:
        return self.n_probs or None

    async def full_response(self, job: Job) -> Any:
        await job.wait_until_finished()

        def choice_json(choice: Choice) -> Json:
            return self._content_fields(job, choice, choice.deltas) | _final_fields(job, choice)

        if len(job.choices) == 1:
            return choice_json(job.choices[0])
        return LazyList(lambda: map(choice_json, job.choices))

    async def stream_events(self, job: Job) -> AsyncIterator[Json]:
        async for choice, delta in job.deltas():
            event = self._content_fields(job, choice, [delta])
            if self.timings_per_token:
                event["timings"] = job.usage(choice).timings()
            yield event
            if delta.finish_reason:
                yield self._content_fields(job, choice, []) | _final_fields(job, choice)

    def _content_fields(self, job: Job, choice: Choice, deltas: Sequence[ReplyDelta]) -> Json:
        includes_tokens = self.return_tokens or self.stream
        result = {
            "index": choice.index,
            "content": "".join(delta.text for delta in deltas),
            "tokens": [delta.token for delta in deltas] if includes_tokens else [],
            "id_slot": choice.request.output.slot,
            "stop": False,
            "tokens_predicted": len(choice.deltas),
            "tokens_evaluated": len(choice.request.prompt),
        }
        if logprobs := logprob_entries(job.llm.tokenizer, deltas):
            result["completion_probabilities"] = logprobs
        return result


def _final_fields(job: Job, choice: Choice) -> Json:
    request = choice.request
    last_delta = choice.deltas[-1]
    return {
        "stop": True,
        "model": job.llm.plan.name,
        "prompt": job.llm.tokenizer.decode(request.prompt, show_control=True),
        "generation_settings": request.sampling.model_dump() | {"n_predict": request.max_tokens},
        "has_new_line": "\n" in choice.text,
        "truncated": False,
        "stop_type": _stop_type(last_delta),
        "stopping_word": last_delta.stop_string or "",
        "tokens_cached": request.output.num_cached_tokens,
        "timings": job.usage(choice).timings(),
    }


def _stop_type(last_delta: ReplyDelta) -> str:
    if last_delta.stop_string:
        return "word"
    return "limit" if last_delta.finish_reason == "length" else "eos"


class _TokenizeRequest(RequestModel):
    ignored_keys = {"model"}

    content: str = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


def tokenize(llm: LLM, body: Json) -> Json:
    request = _TokenizeRequest.model_validate(body)
    tokenizer = llm.tokenizer
    text = request.content
    llm.prompt_processor.check_text_size(text)
    if not request.parse_special:
        text = tokenizer.escape_control_tokens(text)
    with_special = (
        tokenizer.encode_input if llm.plan.model.pooling_head else tokenizer.encode_prompt
    )
    encode = with_special if request.add_special else tokenizer.encode
    ids = array("i", encode(text))

    def token_json(token: int) -> Json:
        data = tokenizer.token_bytes(token, show_control=True)
        try:
            return {"id": token, "piece": data.decode()}
        except UnicodeDecodeError:
            return {"id": token, "piece": list(data)}

    if request.with_pieces:
        return {"tokens": LazyList(lambda: map(token_json, ids))}
    return {"tokens": _ids_json(ids)}


def _ids_json(ids: array[int]) -> RawJson:
    """Converts a chunk at a time, so that there is never a Python object for every id at once."""
    chunks = (
        ",".join(map(str, ids[start : start + _IDS_PER_CHUNK]))
        for start in range(0, len(ids), _IDS_PER_CHUNK)
    )
    return RawJson(f"[{','.join(chunks)}]")


class _DetokenizeRequest(RequestModel):
    ignored_keys = {"model"}

    tokens: FailFastList[StrictInt] = []


def detokenize(llm: LLM, body: Json) -> Json:
    ids = llm.prompt_processor.validate_token_ids(_DetokenizeRequest.model_validate(body).tokens)
    texts = llm.tokenizer.token_texts
    if sum(len(texts[token]) for token in ids if token < len(texts)) > MAX_BODY_BYTES:
        raise InputError(f"the text would be larger than {MAX_BODY_BYTES >> 20} MiB")
    return {"content": llm.tokenizer.decode(ids, show_control=True)}


def apply_template(llm: LLM, body: Json) -> Json:
    text, _ = llm.prompt_processor.render(ChatCompletionRequest.model_validate(body).to_chat())
    return {"prompt": IMAGE_PATTERN.sub(_MEDIA_MARKER, text.replace(ESCAPE_MARK, ""))}


def properties(llm: LLM) -> Json:
    plan = llm.plan
    return {
        "bos_token": llm.tokenizer.bos_token,
        "eos_token": llm.tokenizer.eos_token,
        "default_generation_settings": {
            "n_ctx": plan.capacity.context,
            "params": plan.serving.sampling.model_dump(),
        },
        "total_slots": plan.capacity.parallel,
        "model_alias": plan.name,
        "model_path": plan.source.file or plan.name,
        "modalities": {"vision": bool(plan.projector), "audio": False},
        "chat_template": llm.tokenizer.chat_template,
        "build_info": f"llmdeploy on {llm.backend}",
    }
