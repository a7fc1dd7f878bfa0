"""Writes logprobs as JSON, in the forms of OpenAI's APIs and of llama-server."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from llmdeploy.serve.response_writer import LazyList
from llmdeploy.text.detokenizer import ReplyDelta
from llmdeploy.text.json_values import Json
from llmdeploy.text.tokenizer import Tokenizer

JsonArray = list[Any] | LazyList


def logprob_entries(tokenizer: Tokenizer, deltas: Sequence[ReplyDelta]) -> JsonArray:
    """Returns an entry for each token, or an empty list if the request asked for no logprobs."""
    if not deltas or deltas[0].logprobs is None:
        return []

    def token_entry(token: int, logprob: float) -> Json:
        data = tokenizer.token_bytes(token, show_control=True)
        return {
            "id": token,
            "token": data.decode(errors="replace"),
            "bytes": list(data),
            "logprob": logprob,
        }

    def entry_with_alternatives(delta: ReplyDelta) -> Json:
        assert delta.logprobs
        alternatives = [token_entry(token, logprob) for token, logprob in delta.logprobs.top]
        return token_entry(delta.token, delta.logprobs.logprob) | {"top_logprobs": alternatives}

    return _map_lazily(entry_with_alternatives, deltas)


def legacy_logprobs(tokenizer: Tokenizer, deltas: Sequence[ReplyDelta], text_offset: int) -> Json:
    """The parallel arrays of /v1/completions. The first token's text starts at `text_offset`."""

    def token_text(token: int) -> str:
        return tokenizer.token_bytes(token, show_control=True).decode(errors="replace")

    def alternatives(delta: ReplyDelta) -> dict[str, float]:
        """Among tokens with the same text, the likeliest is written last, and so wins."""
        assert delta.logprobs
        return {token_text(token): logprob for token, logprob in reversed(delta.logprobs.top)}

    text_lengths = (len(delta.text) for delta in deltas[:-1])
    return {
        "tokens": _map_lazily(lambda delta: token_text(delta.token), deltas),
        "token_logprobs": [delta.logprobs.logprob for delta in deltas if delta.logprobs],
        "top_logprobs": _map_lazily(alternatives, deltas),
        "text_offset": list(accumulate(text_lengths, initial=text_offset)),
    }


def _map_lazily(to_json: Callable[[ReplyDelta], Any], deltas: Sequence[ReplyDelta]) -> JsonArray:
    """Logprobs take far more memory as JSON, so those of many tokens are made while writing."""
    if len(deltas) > 1:
        return LazyList(lambda: map(to_json, deltas))
    return list(map(to_json, deltas))
