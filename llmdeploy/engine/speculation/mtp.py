"""Drafts with the model's own multi-token prediction (MTP) layer."""

from collections.abc import Sequence

from llmdeploy.engine.sequence import SequenceState
from llmdeploy.engine.speculation.autoregressive import AutoregressiveDrafter
from llmdeploy.runner.batch import SequenceChunk

# The layer reads the hidden state of the token before, which `num_rejected` selects among those of
# the model's last step. This value selects the hidden state of the layer's own last step instead.
_AFTER_DRAFT_TOKEN = -1


class MtpDrafter(AutoregressiveDrafter):
    runs_mtp_steps = True

    def num_unread_tokens(self, sequence: SequenceState) -> int:
        return 0  # every step of the model also fills the layer's KV cache

    def _next_chunk(self, sequence: SequenceState, draft_tokens: Sequence[int]) -> SequenceChunk:
        if draft_tokens:
            token = draft_tokens[-1]
            num_rejected = _AFTER_DRAFT_TOKEN
        else:
            token = sequence.tokens[-1]
            num_rejected = sequence.last_num_rejected
        return SequenceChunk(
            tokens=[token],
            start_position=sequence.num_computed_tokens + len(draft_tokens),
            slot=sequence.slot,
            pages=sequence.page_table,
            num_rejected=num_rejected,
            rope_offset=sequence.rope_offset(sequence.num_computed_tokens),
        )
