"""Escapes control tokens in a message, so that text such as `<|im_end|>` cannot end its turn."""

import re

# Between the characters of a control token, this keeps the tokenizer from recognizing the token.
# The tokenizer then removes it. It is a noncharacter, which Unicode reserves for internal use.
ESCAPE_MARK = "\ufdd0"


class EscapedText(str):
    """Text whose control tokens are meant as such. What a client wrote in it is escaped already."""


def escape_control_tokens(control_pattern: re.Pattern[str], text: str) -> str:
    """Makes each match of `control_pattern` tokenize as ordinary text."""
    return control_pattern.sub(lambda match: ESCAPE_MARK.join(match[0]), text)
