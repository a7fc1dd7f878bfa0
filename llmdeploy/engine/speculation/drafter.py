"""What the speculator needs from a drafter (a proposer, in vLLM)."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from llmdeploy.engine.sequence import SequenceState


class DraftToken(NamedTuple):
    token: int
    confidence: int  # a small number on the drafter's own scale; acceptance is tracked for each


Drafts = Mapping[SequenceState, Sequence[DraftToken]]


class Drafter(Protocol):
    is_free: bool  # whether drafting takes next to no time

    def prior_acceptance(self, confidence: int | None) -> float:
        """Returns the acceptance rate to assume at first. None asks about any draft token."""

    def num_unread_tokens(self, sequence: SequenceState) -> int:
        """Returns how many of the sequence's tokens it must process before it can draft."""

    def draft(
        self, max_lengths: Mapping[SequenceState, int], should_continue: Callable[[Drafts], bool]
    ) -> Drafts:
        """Drafts up to so many tokens for each sequence.

        A drafter that is not free works in rounds of one token for each sequence, and asks
        `should_continue` after every round.
        """
