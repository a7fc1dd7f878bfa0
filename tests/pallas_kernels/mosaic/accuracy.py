"""What the kernels' tests share: the errors that rounding explains, and a way to run attention."""

from tests.kit.attention_case import TOLERANCE, attention_error

# Relative errors of a matmul, by the type that the activations are rounded to.
FLOAT16_ERROR = 2e-3
INT8_ERROR = 3e-2


def attention_tolerance(cache_type):
    """The kernel reads every type of KV cache as float16."""
    return max(TOLERANCE[cache_type], TOLERANCE["f16"])


def kernel_attention_error(ops, heads, cache_type, steps, **options):
    """`attention_error` with the kernel's own tile size, and NaN in the unused cache slots."""

    def tile_tokens(num_tokens):
        return ops.tile_tokens(heads, num_tokens, len(steps[0]))

    return attention_error(
        ops.attend, tile_tokens, heads, cache_type, steps, stale=float("nan"), **options
    )
