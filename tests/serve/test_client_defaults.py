"""The requests that popular clients send with their default settings are all answered."""

import re

import pytest

from tests.kit.processes import raw
from tests.serve.test_request_fields import CHAT, HELLO, ID_SCHEMA, MESSAGES, RESPONSES

CACHE_HINT = {"cache_control": {"type": "ephemeral"}}
CLIENTS = {
    "claude-code": (
        MESSAGES + "?beta=true",
        {
            "system": [{"type": "text", "text": "You are an agent."} | CACHE_HINT],
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": "List them."}]},
                {
                    "role": "assistant",
                    "content": [
                        {"type": "thinking", "thinking": "Hm.", "signature": ""},
                        {"type": "tool_use", "id": "t", "name": "Bash", "input": {"id": 5}},
                    ],
                },
                {
                    "role": "user",
                    "content": [
                        {"type": "tool_result", "tool_use_id": "t", "is_error": False} | CACHE_HINT
                    ],
                },
                {"role": "system", "content": [{"type": "text", "text": "A note."} | CACHE_HINT]},
            ],
            "tools": [{"name": "Bash", "description": "Runs", "input_schema": ID_SCHEMA}],
            "metadata": {"user_id": '{"device_id": "d", "session_id": "s"}'},
            "thinking": {"type": "adaptive", "display": "updates"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "output_config": {"effort": "high"},
            "diagnostics": {"previous_message_id": None},
            "safeguards": [{"type": "dangerous_tool_use"}],
        },
    ),
    "codex": (
        RESPONSES,
        {
            "instructions": "You are an agent.",
            "input": [
                {
                    "type": "message",
                    "role": "developer",
                    "content": [{"type": "input_text", "text": "a"}],
                },
                {"type": "reasoning", "summary": [], "content": None, "encrypted_content": None},
                {"type": "function_call", "name": "shell", "arguments": "{}", "call_id": "c"},
                {"type": "function_call_output", "call_id": "c", "output": "done"},
            ],
            "tools": [
                {"type": "function", "name": "shell", "strict": False, "parameters": ID_SCHEMA},
                {
                    "type": "custom",
                    "name": "apply_patch",
                    "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "a"'},
                },
                {"type": "web_search", "external_web_access": False},
            ],
            "tool_choice": "auto",
            "parallel_tool_calls": False,
            "reasoning": {"effort": "medium", "summary": "auto"},
            "store": False,
            "include": ["reasoning.encrypted_content"],
            "prompt_cache_key": "s",
            "text": {"verbosity": "low"},
            "client_metadata": {"x-codex-installation-id": "i"},
        },
    ),
    "llama.cpp-web-ui": (
        CHAT,
        {
            "messages": HELLO,
            "return_progress": True,
            "sse_ping_interval": 1,
            "reasoning_format": "auto",
            "reasoning_control": True,
            "chat_template_kwargs": {"enable_thinking": True},
            "thinking_budget_tokens": 512,
            "temperature": 0.8,
            "n_predict": -1,
            "dynatemp_range": 0,
            "dynatemp_exponent": 1,
            "top_k": 40,
            "top_p": 0.95,
            "min_p": 0.05,
            "xtc_probability": 0,
            "xtc_threshold": 0.1,
            "typ_p": 1,
            "repeat_last_n": 64,
            "repeat_penalty": 1,
            "dry_multiplier": 0,
            "dry_base": 1.75,
            "dry_allowed_length": 2,
            "dry_penalty_last_n": -1,
            "samplers": ["top_k", "typ_p", "top_p", "min_p", "temperature"],
            "backend_sampling": False,
            "timings_per_token": True,
        },
    ),
    "open-webui": (CHAT, {"messages": HELLO, "stream_options": {"include_usage": True}}),
}


@pytest.mark.parametrize("name", CLIENTS)
def test_what_clients_send_by_default_is_answered(tiny_server, name):
    path, body = CLIENTS[name]
    status, events = raw(
        tiny_server, "POST", path, body | {"model": "m", "stream": True, "max_tokens": 3}
    )
    assert status == 200, events
    assert re.search(r"message_stop|response\.(in)?complete|\[DONE\]", events)
    assert '"type":"error"' not in events
