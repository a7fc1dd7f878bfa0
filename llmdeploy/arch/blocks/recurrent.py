"""What recurrent blocks share: the size of their convolution, and the state that they keep."""

from llmdeploy.arch.settings import Settings
from llmdeploy.arch.state import StateSpec


def read_conv_kernel_size(settings: Settings, key: str) -> int:
    size = settings.integer(key)
    if size < 2:
        raise settings.refusal(f"{key} must be at least 2, not {size}")
    return size


def has_kv_heads(settings: Settings, layer: int) -> bool:
    """A hybrid model's file marks the layers without attention by giving them no KV heads."""
    return settings.integer("attention.head_count_kv", 0, layer) > 0


def conv_state(channels: int, kernel_size: int, draft_tokens: int) -> dict[str, StateSpec]:
    """The convolution's last inputs, with room to go back over rejected draft tokens."""
    return {"conv": StateSpec((kernel_size - 1 + draft_tokens, channels))}


def recurrent_state(
    shape: tuple[int, ...], input_size: int, draft_tokens: int
) -> dict[str, StateSpec]:
    """For a recurrence that takes `input_size` values from each token."""
    state = {"recurrent": StateSpec(shape)}
    if draft_tokens:
        # The inputs of draft tokens, which wait until it is known whether they were accepted.
        state["pending"] = StateSpec((draft_tokens, input_size))
    return state
