"""The request fields that are accepted although they are not implemented.

Any other unknown field gets a 400 that names it.
"""

from typing import Any

# No value of these changes the answer.
IGNORED_KEYS = {
    # These are labels, or concern storage, billing and routing.
    "model", "metadata", "client_metadata", "request_id", "session_id", "store", "storage_routing",
    "service_tier", "speed", "inference_geo", "billing_policy", "user_profile_id", "workspace_id",
    "access_programs", "diagnostics", "safeguards", "priority", "id_slot", "server_timeout_minutes",
    # These are hints for speed.
    "cache_control", "prompt_cache_key", "prompt_cache_retention", "prediction", "n_cache_reuse",
    "backend_sampling", "guided_decoding_backend", "stream_interval",
    "speculative.n_max", "speculative.n_min", "speculative.p_min",
    # These ask for events that clients can do without, or for an endpoint that is not served.
    "return_progress", "sse_ping_interval", "reasoning_control",
    # The context is never shifted or truncated.
    "n_keep", "n_discard", "truncation_side",
    # These tune samplers that `NEUTRAL_VALUES` keeps off.
    "mirostat_tau", "mirostat_eta", "dry_base", "dry_allowed_length", "dry_penalty_last_n",
    "dry_sequence_breakers", "xtc_threshold", "dynatemp_exponent", "adaptive_decay",
    "length_penalty",
}  # fmt: skip

# Each of these is accepted only with one of its values, which leave the feature off.
NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    # OpenAI
    "best_of": (1,),
    "functions": ([],),
    "function_call": ("none",),
    "modalities": (["text"],),
    "background": (False,),
    "context_management": ([],),
    "prompt_cache_options": tuple(
        mode | ttl
        for mode in ({}, {"mode": "implicit"}, {"mode": "explicit"})
        for ttl in ({}, {"ttl": "30m"}, {"ttl": "12h"})
    ),
    # Anthropic
    "mcp_servers": ([],),
    # llama-server
    "typical_p": (1,),
    "typ_p": (1,),
    "tfs_z": (1,),
    "mirostat": (0,),
    "dry_multiplier": (0,),
    "xtc_probability": (0,),
    "dynatemp_range": (0,),
    "top_n_sigma": (-1, 0),
    "adaptive_target": (-1,),
    "min_keep": (0, 1),
    "n_probs": (0,),
    "n_indent": (0,),
    "t_max_predict_ms": (-1, 0),
    "grammar_lazy": (False,),
    "grammar_triggers": ([],),
    "preserved_tokens": ([],),
    "post_sampling_probs": (False,),
    "return_tokens": (False,),
    "response_fields": ([],),
    "image_data": ([],),
    "timings_per_token": (False,),
    "verbose": (False,),
    "lora": ([],),
    # vLLM
    "use_beam_search": (False,),
    "bad_words": ([],),
    "echo": (False,),
    "spaces_between_special_tokens": (True, False),  # No spaces are ever added.
    "return_tokens_as_token_ids": (False,),
    "return_token_ids": (False,),
    "return_prompt_text": (False,),
    "watermarking": (False,),
    "vllm_xargs": ({},),
}

# These apply in addition when the prompt is a conversation.
CHAT_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "reasoning_format": ("auto", "deepseek"),
    "parse_tool_calls": (True,),
    "include_reasoning": (True,),
    "add_special_tokens": (False,),
    "documents": ([],),
    "mm_processor_kwargs": ({},),
}
