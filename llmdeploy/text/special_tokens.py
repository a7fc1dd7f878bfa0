"""Finds the tokens of a vocabulary that structure a conversation, and those that end a turn."""

import re
from collections.abc import Iterable
from itertools import groupby

from gguf import TokenType

from llmdeploy.text.vocabulary import Vocabulary

# Each of these ends a turn if the vocabulary has it. llama.cpp calls them EOG tokens.
_END_OF_TURN_TOKENS = {
    "<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|end|>",
    "<|return|>", "<|call|>", "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "[EOS]",
    "[EOT]", "<EOT>", "<|EOT|>", "<｜end▁of▁sentence｜>", "[e~[",
}  # fmt: skip
# GLM has no token for the end of its turn. It writes the start of the next one.
_GLM_NEXT_TURNS = {"<|user|>", "<|observation|>"}
# gpt-oss separates its reasoning from its answer with these, so they end no turn and stay visible.
_HARMONY_TOKENS = {"<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>"}


class SpecialTokens:
    """`templates` is the source of all of the model's chat templates."""

    end_of_turn_ids: set[int]
    hidden_ids: set[int]  # the tokens that an answer's text does not show
    reserved_ids: set[int]  # the tokens that structure a conversation, which no message may spell
    reserved_pattern: re.Pattern[str]  # It matches the text of any reserved token.
    pattern: re.Pattern[str]  # It matches that of user-defined tokens too.

    def __init__(self, vocabulary: Vocabulary, templates: str) -> None:
        ids = vocabulary.ids
        control = vocabulary.texts_with_type(TokenType.CONTROL, TokenType.UNKNOWN)
        user_defined = vocabulary.texts_with_type(TokenType.USER_DEFINED)
        harmony = _HARMONY_TOKENS & ids.keys() if "<|return|>" in ids else set()

        declared_ids = {
            vocabulary.settings[key]
            for key in ("eos_token_id", "eot_token_id", "eom_token_id")
            if key in vocabulary.settings
        }
        end_of_turn = (_END_OF_TURN_TOKENS - harmony) & ids.keys()
        if _GLM_NEXT_TURNS.issubset(ids):
            end_of_turn |= _GLM_NEXT_TURNS
        # For Gemma and Qwen, </s> is only an HTML tag.
        if ids.get("</s>") in declared_ids or ("</s>" in control and "<eos>" not in ids):
            end_of_turn.add("</s>")
        self.end_of_turn_ids = declared_ids | {ids[text] for text in end_of_turn}
        self.hidden_ids = {ids[text] for text in (control | end_of_turn) - harmony}

        # A user-defined token such as <think> is structure too, if a template writes it.
        markup = {
            text
            for text in user_defined
            if text[0] + text[-1] in ("<>", "[]", "｜｜") and text in templates
        }
        reserved = control | end_of_turn | markup | harmony
        self.reserved_ids = {ids[text] for text in reserved}
        self.reserved_pattern = _pattern_for_any(reserved)
        self.pattern = _pattern_for_any(user_defined | reserved)


def _pattern_for_any(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern that captures the longest of `texts` at a position, and nothing else.

    The texts are grouped by their first character, or Gemma's thousands would all be tried at
    every space.
    """
    ordered = sorted(texts, key=lambda text: (text[0], -len(text), text))
    groups = [
        f"{re.escape(first)}(?:{'|'.join(re.escape(text[1:]) for text in group)})"
        for first, group in groupby(ordered, key=lambda text: text[0])
    ]
    return re.compile(f"({'|'.join(groups) or '(?!)'})")
