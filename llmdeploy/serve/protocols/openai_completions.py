"""OpenAI's /v1/completions, which continues raw prompts."""

from collections.abc import Sequence

from llmdeploy.errors import InputError
from llmdeploy.serve.job import Choice, Job
from llmdeploy.serve.protocols.base_request import RawPromptRequest
from llmdeploy.serve.protocols.logprobs import legacy_logprobs, logprob_entries
from llmdeploy.serve.protocols.openai_choices import ChoicesRequest
from llmdeploy.text.detokenizer import ReplyDelta
from llmdeploy.text.json_values import Json


class CompletionRequest(RawPromptRequest, ChoicesRequest):
    id_prefix = "cmpl-"
    response_object = "text_completion"
    chunk_object = "text_completion"

    logprobs: int | None = None
    echo: bool = False

    def num_top_logprobs(self) -> int | None:
        if self.echo and self.logprobs is not None:
            raise InputError("echo with logprobs is not supported")
        return self.logprobs

    def full_content(self, job: Job, choice: Choice) -> Json:
        return self._content(job, choice, choice.deltas, text_offset=0)

    def chunk_content(self, job: Job, choice: Choice, delta: ReplyDelta) -> Json | None:
        content = self._content(
            job, choice, [delta], text_offset=choice.text_length - len(delta.text)
        )
        return content if any(content.values()) or delta.finish_reason else None

    def _content(
        self, job: Job, choice: Choice, deltas: Sequence[ReplyDelta], text_offset: int
    ) -> Json:
        """`deltas` are the choice's latest, and their text starts at `text_offset`."""
        tokenizer = job.llm.tokenizer
        text = "".join(delta.text for delta in deltas)
        includes_first_token = len(deltas) == len(choice.deltas)
        if self.echo and includes_first_token:
            prompt = self.prompt[choice.index // self.n]
            prompt_text = prompt if isinstance(prompt, str) else tokenizer.decode(prompt)
            text = prompt_text + text
        content: Json = {"text": text}
        if entries := logprob_entries(tokenizer, deltas):
            arrays = legacy_logprobs(tokenizer, deltas, text_offset)
            content["logprobs"] = arrays | {"content": entries}
        return content
