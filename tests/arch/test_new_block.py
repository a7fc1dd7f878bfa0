"""A new kind of block is its declaration, its forward pass and one registration.

Everything else must follow: checking the file, planning, splitting, loading, the prefix cache and
saved plans. This also serves as the smallest whole example of a block and a model family.
"""

from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
import pytest

import llmdeploy
from llmdeploy.arch.block import Block, Layer
from llmdeploy.arch.family import ModelFamily
from llmdeploy.arch.models import llama
from llmdeploy.arch.registry import MODEL_FAMILIES
from llmdeploy.arch.state import StateSpec
from llmdeploy.arch.tensor_list import COLUMN_PARALLEL, ROW_PARALLEL
from llmdeploy.arch.tensors import Role
from llmdeploy.arch.work import Work
from llmdeploy.layers.registry import IMPLEMENTATIONS, Implementation
from llmdeploy.layers.tensor_parallel import row_parallel_project
from llmdeploy.plans.saved import read_plan, save_plan
from pallas_kernels.operands import last_rows, store_by_slot
from tests.kit.editing import rewrite, stored_tensors
from tests.kit.logits import generate_greedy, recipe
from tests.kit.reference import Reference

HIDDEN_SIZE = 256
RANK = 64


@dataclass(frozen=True, kw_only=True)
class TokenShift(Block):
    """Adds a low-rank projection of the previous token's hidden state."""

    role = Role.ATTENTION

    rank: int

    @property
    def anchor(self):
        return "shift_up.weight"

    def declare_tensors(self, tensors):
        tensors.linear("shift_down", (self.rank, tensors.hidden_size), COLUMN_PARALLEL)
        tensors.linear("shift_up", (tensors.hidden_size, self.rank), ROW_PARALLEL, is_output=True)

    def state(self, cache_type, draft_tokens):
        return {"last": StateSpec((1, self.rank // self.tp_size))}

    def work(self, hidden_size):
        return Work(
            activation_size=2 * self.rank // self.tp_size, all_reduces=int(self.tp_size > 1)
        )

    def sharded(self, split):
        return replace(self, tp_size=split.size) if split.allows(self.anchor) else self


def forward(block, scope, x, residual):
    sequences = scope.metadata.sequences
    first_token, _, start_position, slot = sequences.table[sequences.token_sequences].T
    low_rank = scope.project(x, "shift_down")
    from_last_step = jnp.where(start_position[:, None] > 0, scope.state["last"][slot, 0], 0)
    is_first = jnp.arange(len(x)) == first_token
    shifted = jnp.where(is_first[:, None], from_last_step, jnp.roll(low_rank, 1, 0))
    latest = last_rows(low_rank, sequences, 1)
    scope.state["last"] = store_by_slot(scope.state["last"], sequences, latest)
    return row_parallel_project(scope, shifted, "shift_up", residual, block.tp_size)


def read_layer(settings, layer):
    shift = TokenShift(rank=settings.integer("shift_rank"))
    blocks = llama.read_layer(settings, layer).blocks
    return Layer((shift, *blocks) if layer == 0 else blocks)


@pytest.fixture
def shifted_model(tiny, tmp_path, monkeypatch):
    """The tiny llama with that block ahead of its first layer, and the block's two matrices."""
    implementation = Implementation(forward, lambda block, batch, ops: batch.sequence_metadata)
    monkeypatch.setitem(IMPLEMENTATIONS, TokenShift, implementation)
    family = ModelFamily(architectures=("llama",), read_layer=read_layer)
    monkeypatch.setitem(MODEL_FAMILIES, "llama", family)
    rng = np.random.default_rng(0)
    down = rng.normal(0, HIDDEN_SIZE**-0.5, (RANK, HIDDEN_SIZE)).astype(np.float32)
    up = rng.normal(0, RANK**-0.5, (HIDDEN_SIZE, RANK)).astype(np.float32)
    tensors = {"blk.0.shift_down.weight": down, "blk.0.shift_up.weight": up}
    return rewrite(tiny, tmp_path / "shifted.gguf", {"llama.shift_rank": RANK}, tensors), down, up


def expected_logits(tiny, tmp_path, tokens, down, up):
    """The block comes first, so for distinct tokens it equals a llama with other embeddings."""
    table = stored_tensors(tiny)["token_embd.weight"].copy()
    table[tokens[1:]] += table[tokens[:-1]] @ down.T @ up.T
    path = rewrite(tiny, tmp_path / "folded.gguf", tensors={"token_embd.weight": table})
    return Reference(path).logits(tokens)


@pytest.mark.parametrize(
    "keys",
    [pytest.param({}, marks=pytest.mark.quick), {"profile": "emulated", "split": "tensor"}],
    ids=["cpu", "tensor parallel"],
)
def test_it_is_planned_saved_loaded_and_cached(shifted_model, tiny, tmp_path, keys):
    path, down, up = shifted_model
    plan = llmdeploy.plan(recipe(path, "cpu", context=128, parallel=1) | keys)
    assert plan.model.layers[0].blocks[0].tp_size == plan.model.tp_size
    save_plan(plan, tmp_path / "plan.json")
    assert read_plan(tmp_path / "plan.json").model == plan.model

    tokens = np.random.default_rng(0).permutation(384)[:80].tolist()
    expected = expected_logits(tiny, tmp_path, tokens, down, up)[-1]
    with llmdeploy.load(tmp_path / "plan.json") as llm:
        fresh, resumed = (generate_greedy(llm, tokens, 1) for _ in range(2))
        assert resumed.output.num_cached_tokens == 64  # from a checkpoint of the block's state
        for result in (fresh, resumed):
            np.testing.assert_allclose(result.logits[0], expected, atol=2e-3)
        for pool, actual in llm.memory().items():
            planned = plan.memory[pool]
            assert (actual["weights"], actual["cache"]) == (planned.weights, planned.cache)


@pytest.mark.quick
def test_its_tensors_are_required(shifted_model, tmp_path):
    path = rewrite(shifted_model[0], tmp_path / "bad.gguf", tensors={"blk.0.shift_up.weight": None})
    with pytest.raises(llmdeploy.InputError, match="blk.0.shift_up.weight is missing"):
        llmdeploy.plan(recipe(path))
