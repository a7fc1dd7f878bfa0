"""Everything between text and token ids.

On the way in: chat templates, the tokenizer, and the grammars for structured output. On the way
out: the detokenizer, and the parsers for reasoning and tool calls.
"""
