"""The response with a list of `choices`, which OpenAI's completions and chat completions share."""

from collections.abc import AsyncIterator
from typing import ClassVar

from llmdeploy.llm.request_model import RequestModel
from llmdeploy.serve.job import Choice, Job
from llmdeploy.serve.protocols.base_request import GenerateRequest
from llmdeploy.serve.response_writer import LazyList
from llmdeploy.text.detokenizer import ReplyDelta
from llmdeploy.text.json_values import Json


class _StreamOptions(RequestModel):
    ignored_keys = {"include_obfuscation"}  # It asks for padding, which is no part of the answer.

    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChoicesRequest(GenerateRequest):
    """Writes the envelope and the usage. A subclass writes the content of each choice."""

    ends_stream_with_done = True
    id_prefix: ClassVar[str]
    response_object: ClassVar[str]  # the value of `object` in a full response
    chunk_object: ClassVar[str]  # the value of `object` in a streamed chunk

    stream_options: _StreamOptions = _StreamOptions()
    timings_per_token: bool = False

    def full_content(self, job: Job, choice: Choice) -> Json:
        """The fields that hold the whole content of a finished choice."""
        raise NotImplementedError

    def chunk_content(self, job: Job, choice: Choice, delta: ReplyDelta) -> Json | None:
        """The fields that hold what one token adds, or None if there is nothing to send."""
        raise NotImplementedError

    async def full_response(self, job: Job) -> Json:
        await job.wait_until_finished()
        choices = LazyList(
            lambda: (_choice_json(choice, self.full_content(job, choice)) for choice in job.choices)
        )
        return self._envelope(job, self.response_object, choices) | _usage_fields(job)

    async def stream_events(self, job: Job) -> AsyncIterator[Json]:
        async for choice, delta in job.deltas():
            content = self.chunk_content(job, choice, delta)
            if content is None:
                continue
            chunk = self._envelope(job, self.chunk_object, [_choice_json(choice, content)])
            if self.stream_options.continuous_usage_stats:
                chunk |= _usage_fields(job)
            elif delta.finish_reason or self.timings_per_token:
                chunk["timings"] = job.usage().timings()
            yield chunk
        if self.stream_options.include_usage:
            yield self._envelope(job, self.chunk_object, choices=[]) | _usage_fields(job)

    def _envelope(self, job: Job, object_name: str, choices: list[Json] | LazyList) -> Json:
        return {
            "id": self.id_prefix + job.id,
            "object": object_name,
            "created": job.created,
            "model": job.llm.plan.name,
            "choices": choices,
        }


def _choice_json(choice: Choice, content: Json) -> Json:
    return {
        "index": choice.index,
        "logprobs": None,
        **content,
        "finish_reason": choice.deltas[-1].finish_reason,
    }


def _usage_fields(job: Job) -> Json:
    usage = job.usage()
    return {
        "usage": {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.generated_tokens,
            "total_tokens": usage.prompt_tokens + usage.generated_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        },
        "timings": usage.timings(),
    }
