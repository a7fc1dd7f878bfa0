"""The sizes that the planner reads agree with the tiles that the kernels use."""

from itertools import product

import pytest

from pallas_kernels.formats import FORMATS
from pallas_kernels.gpu_sizes import (
    MAX_TILE_TOKENS,
    TYPICAL_TILE_TOKENS,
    estimated_sorted_rows,
)
from pallas_kernels.operands import max_tiles
from pallas_kernels.tiles import look_up, tile_key

pytestmark = pytest.mark.quick


def default_tile_tokens(architecture, weight_type, num_tokens):
    return look_up(tile_key(architecture, weight_type, num_tokens), {}).tokens


def test_the_typical_and_the_largest_tile_are_defaults_for_prefill_on_hopper():
    assert default_tile_tokens("sm_90", "Q4_K", 2048) == TYPICAL_TILE_TOKENS
    assert max(default_tile_tokens("sm_90", name, 2048) for name in FORMATS) == MAX_TILE_TOKENS


@pytest.mark.parametrize("weight_type", ["Q4_K", "MXFP4", "F16"])
def test_the_estimate_of_sorted_rows_covers_the_default_tiles(weight_type):
    for num_tokens, num_experts, top_k in product((8, 70, 512, 2048), (8, 60, 256), (2, 8)):
        num_pairs = num_tokens * top_k
        tile_tokens = default_tile_tokens("sm_90", weight_type, max(8, num_pairs / num_experts))
        rows = max_tiles(num_experts, tile_tokens, num_pairs) * tile_tokens
        assert rows <= estimated_sorted_rows(num_experts, num_pairs)
