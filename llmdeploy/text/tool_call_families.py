"""Tool-call formats: how each family of models writes its tool calls and marks its reasoning.

One `ToolCallFormat` drives both the output parser and the grammar that enforces a call. To support
another family, define its format here and add it to `TOOL_CALL_FORMATS`.
"""

from dataclasses import replace

from llmdeploy.text.tool_arguments import DSML_TAGS, GEMMA_QUOTE, GLM_TAGS, MINIMAX_TAGS, QWEN_TAGS
from llmdeploy.text.tool_call_formats import ToolCallFormat

_JSON_CALL_START = '{"name": "NAME", "arguments": '

# gpt-oss writes a series of messages, each with a header that names its channel and recipient.
HARMONY = ToolCallFormat(
    template_signature=("<|channel|>",),
    before_arguments="<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>",
    call_pattern=r".*?to=functions\.([^\s<]+).*?<\|message\|>(.*)",
    reasoning_start="<|channel|>analysis<|message|>",
    reasoning_end="<|end|><|start|>assistant",
    other_markers=("<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>"),
    one_call_per_message=True,
)
HARMONY_ANSWER_START = "<|channel|>final<|message|>"

DEEPSEEK = ToolCallFormat(
    template_signature=("<｜tool▁sep｜>",),
    section_start="<｜tool▁calls▁begin｜>",
    call_start="<｜tool▁call▁begin｜>",
    before_arguments="NAME<｜tool▁sep｜>",
    call_end="<｜tool▁call▁end｜>",
    section_end="<｜tool▁calls▁end｜>",
    call_pattern=(
        r"(?:function<｜tool▁sep｜>(?=\w))?([^\s<]+)(?:<｜tool▁sep｜>|\s*```json)(.*?)(?:```)?"
    ),
    other_markers=("<｜tool▁sep｜>",),
)

DEEPSEEK_V32 = ToolCallFormat(
    template_signature=("｜DSML｜", "function_calls>"),
    section_start="<｜DSML｜function_calls>",
    section_padding="\n",
    call_start='<｜DSML｜invoke name="',
    before_arguments='NAME">\n',
    call_end="</｜DSML｜invoke>",
    section_end="</｜DSML｜function_calls>",
    call_pattern=r'([^"\s]+)">(.*)',
    argument_syntax=DSML_TAGS,
)

MINIMAX = ToolCallFormat(
    template_signature=("<minimax:tool_call>", "<parameter name="),
    section_start="<minimax:tool_call>",
    section_padding="\n",
    call_start='<invoke name="',
    before_arguments='NAME">\n',
    call_end="</invoke>",
    section_end="</minimax:tool_call>",
    call_pattern=r'([^"\s]+)">(.*)',
    argument_syntax=MINIMAX_TAGS,
)

KIMI = ToolCallFormat(
    template_signature=("<|tool_call_argument_begin|>",),
    section_start="<|tool_calls_section_begin|>",
    call_start="<|tool_call_begin|>",
    before_arguments="functions.NAME:INDEX<|tool_call_argument_begin|>",
    call_end="<|tool_call_end|>",
    section_end="<|tool_calls_section_end|>",
    call_pattern=r"(?:functions\.)?([^\s<]+?)(?::\d+)?\s*<\|tool_call_argument_begin\|>(.*)",
    other_markers=("<|tool_call_argument_begin|>",),
)

GEMMA = ToolCallFormat(
    template_signature=("<|tool_call>",),
    call_start="<|tool_call>",
    before_arguments="call:NAME",
    call_end="<tool_call|>",
    call_pattern=r"call:([^\s{]+)(.*)",
    argument_syntax="gemma",
    reasoning_start="<|channel>thought",
    reasoning_end="<channel|>",
    other_markers=(GEMMA_QUOTE, "<|channel>"),
)

QWEN_XML = ToolCallFormat(
    template_signature=("<parameter=",),
    call_start="<tool_call>",
    before_arguments="\n<function=NAME>\n",
    after_arguments="</function>\n",
    call_end="</tool_call>",
    call_pattern=r"<function=([^>\s]+)>(.*)</function>",
    argument_syntax=QWEN_TAGS,
)

# GLM-4.7 and later.
GLM = ToolCallFormat(
    template_signature=("<tool_call>", "<arg_key>"),
    call_start="<tool_call>",
    before_arguments="NAME",
    call_end="</tool_call>",
    call_pattern=r"([^\s<{]+)(.*)",
    argument_syntax=GLM_TAGS,
    other_markers=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
)

# GLM-4.5 and 4.6 give each part a line of its own.
GLM_45 = replace(
    GLM,
    template_signature=("<tool_call>", "</arg_key>\n<arg_value>"),
    before_arguments="NAME\n",
    argument_syntax=replace(
        GLM_TAGS, start="<arg_key>NAME</arg_key>\n<arg_value>", end="</arg_value>\n"
    ),
    answer_starts_with_space=True,
)

# A call ends where the next one starts, or with the turn.
MISTRAL = ToolCallFormat(
    template_signature=("[TOOL_CALLS]", "[ARGS]"),
    call_start="[TOOL_CALLS]",
    before_arguments="NAME[ARGS]",
    call_pattern=r"([^\s\[]+)(?:\[CALL_ID\]\w+)?\[ARGS\](.*)",
    reasoning_start="[THINK]",
    reasoning_end="[/THINK]",
    other_markers=("[ARGS]", "[CALL_ID]"),
)

MISTRAL_SMALL_32 = replace(
    MISTRAL,
    template_signature=("[TOOL_CALLS]", "[CALL_ID]"),
    before_arguments="NAME[CALL_ID]UNIQUE[ARGS]",
)

MISTRAL_NEMO = ToolCallFormat(
    template_signature=("[TOOL_CALLS]",),
    call_start="[TOOL_CALLS]",
    before_arguments=_JSON_CALL_START,
    after_arguments=', "id": "UNIQUE"}',
    is_list=True,
)

# Nemotron 3 writes calls as Qwen3-Coder does.
NEMOTRON_NANO_2 = ToolCallFormat(
    template_signature=("<TOOLCALL>",),
    call_start="<TOOLCALL>",
    before_arguments=_JSON_CALL_START,
    after_arguments="}",
    call_end="</TOOLCALL>",
    is_list=True,
)

PHI_4_MINI = replace(
    NEMOTRON_NANO_2,
    template_signature=("<|/tool|>",),
    call_start="<|tool_call|>",
    call_end="<|/tool_call|>",
)

# Granite 4 writes calls as Hermes does.
GRANITE_3 = replace(
    NEMOTRON_NANO_2,
    template_signature=("<|start_of_role|>", "<|tool_call|>"),
    call_start="<|tool_call|>",
    call_end="",
    answer_tags=("<response>", "</response>"),
)

LFM = ToolCallFormat(
    template_signature=("<|im_start|>", "List of tools: "),
    call_start="<|tool_call_start|>",
    before_arguments="NAME(",
    after_arguments=")",
    call_end="<|tool_call_end|>",
    is_list=True,
    argument_syntax="python",
)

# Llama 3 has no markers. An answer is a tool call if it is a JSON object that names a tool.
LLAMA = ToolCallFormat(
    template_signature=("ipython",),
    before_arguments='{"name": "NAME", "parameters": ',
    after_arguments="}",
    one_call_per_message=True,
)

# This is also the fallback for models that know no tools. Their system prompt then teaches it.
HERMES = ToolCallFormat(
    template_signature=(),
    call_start="<tool_call>",
    before_arguments="\n" + _JSON_CALL_START,
    after_arguments="}\n",
    call_end="</tool_call>",
)

# The first whose signature a template contains is the model's.
TOOL_CALL_FORMATS = (
    HARMONY, DEEPSEEK, DEEPSEEK_V32, MINIMAX, KIMI, GEMMA, QWEN_XML, GLM_45, GLM, MISTRAL_SMALL_32,
    MISTRAL, MISTRAL_NEMO, NEMOTRON_NANO_2, PHI_4_MINI, GRANITE_3, LFM, LLAMA, HERMES,
)  # fmt: skip


def detect_tool_call_format(template_source: str) -> ToolCallFormat:
    return next(
        call_format
        for call_format in TOOL_CALL_FORMATS
        if all(text in template_source for text in call_format.template_signature)
    )
