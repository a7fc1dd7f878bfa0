"""The engine's loop around a toy model, whose state is the tokens that it has seen."""

from dataclasses import replace

from llmdeploy.engine.kv_cache_manager import KVCacheManager
from llmdeploy.engine.scheduler import Scheduler
from llmdeploy.engine.step_budget import StepBudget
from llmdeploy.plans.capacity import Capacity, StepShape
from llmdeploy.runner.cache_copy import CopyKind
from pallas_kernels.heads import PAGE_SIZE

STEP_TOKENS = 64
SAMPLED_TOKEN = 7
# These are the rollback limits of models with full attention, recurrent layers and sliding windows.
FULL_ATTENTION = None
RECURRENT = 0
SLIDING_WINDOW = PAGE_SIZE
ROLLBACK_LIMITS = [FULL_ATTENTION, RECURRENT, SLIDING_WINDOW]


class ToyModel:
    def __init__(self, rollback_limit):
        self.rollback_limit = rollback_limit
        self.pages = {}
        self.host_pages = {}
        self.slots = {}  # a slot's tokens, and the draft tokens that it holds apart

    def copy(self, copy):
        if copy.kind == CopyKind.SAVE_CHECKPOINT:
            for part, page in enumerate(copy.targets):
                self.pages[page] = {"part": part, "state": self.slots[copy.sources[0]]}
        elif copy.kind == CopyKind.RESTORE_CHECKPOINT:
            state = self.pages[copy.sources[0]]["state"]
            for part, page in enumerate(copy.sources):
                assert self.pages[page] == {"part": part, "state": state}
            self.slots[copy.targets[0]] = state
        else:
            sources = self.host_pages if copy.kind == CopyKind.FROM_HOST else self.pages
            targets = self.host_pages if copy.kind == CopyKind.TO_HOST else self.pages
            for source, target in zip(copy.sources, copy.targets, strict=True):
                targets[target] = dict(sources[source])

    def forward(self, chunk, tokens, before):
        """Writes the chunk's tokens, and checks that the sequence sees just its own."""
        for position, token in enumerate(tokens, chunk.start_position):
            page = self.pages.setdefault(chunk.pages[position // PAGE_SIZE], {})
            page.pop("state", None)
            page[position % PAGE_SIZE] = token
        expected = before + tokens
        visible = [
            self.pages[chunk.pages[position // PAGE_SIZE]][position % PAGE_SIZE]
            for position in range(len(expected))
        ]
        assert visible == expected
        if self.rollback_limit is None:
            return
        if chunk.start_position:
            state, draft = self.slots[chunk.slot]
            assert chunk.num_accepted + chunk.num_rejected == len(draft)
            state = state + draft[: chunk.num_accepted]
            assert 0 <= len(state) - chunk.start_position <= self.rollback_limit
            assert state[: chunk.start_position] == before
        num_kept = len(expected) - chunk.num_draft_tokens
        self.slots[chunk.slot] = expected[:num_kept], expected[num_kept:]


class ToyEngine:
    def __init__(
        self,
        *,
        rollback_limit=FULL_ATTENTION,
        checkpoint_pages=2,
        run_ahead=False,
        draft=lambda sequence: [],
        **sizes,
    ):
        sizes = {"context": 320, "parallel": 4, "cache_tokens": 1280, "prefix_cache": True} | sizes
        step = StepShape(tokens=STEP_TOKENS, sequences=sizes["parallel"], logit_rows=STEP_TOKENS)
        capacity = Capacity(cache_type="f16", steps=(step,), **sizes)
        self.kv_cache = KVCacheManager(
            capacity,
            rollback_limit=rollback_limit,
            checkpoint_pages=0 if rollback_limit is None else checkpoint_pages,
        )
        budget = StepBudget(lambda tokens, sequences, depth: 1e-3, STEP_TOKENS)
        self.scheduler = Scheduler(capacity, self.kv_cache, budget)
        self.queue = self.scheduler.queue
        self.model = ToyModel(rollback_limit)
        self.run_ahead = run_ahead
        self.draft = draft
        self.num_steps = 0
        self.num_computed_tokens = 0
        self.first_token_step = {}
        self._in_flight = []

    def serve(self, *sequences):
        """Runs these and all earlier sequences to their end."""
        for sequence in sequences:
            self.queue.add(sequence)
        while self.step():
            assert self.num_steps < 20_000

    def step(self):
        """Returns whether there was anything to do."""
        scheduler = self.scheduler
        self.queue.update()
        assert scheduler.running or not self.queue.waiting
        drafts = {}
        if not self.run_ahead and all(sequence.is_decoding for sequence in scheduler.running):
            for sequence in scheduler.running:
                draft = self.draft(sequence)[: sequence.num_runnable_tokens - 1]
                drafts[sequence] = draft[: scheduler.allocate_draft_pages(sequence, len(draft))]
        batch = scheduler.schedule(drafts)
        while self.kv_cache.pending_copies:
            self.model.copy(self.kv_cache.pending_copies.pop(0))

        num_tokens = sum(chunk.num_tokens for _, chunk in batch)
        assert num_tokens <= STEP_TOKENS
        self.num_steps += 1
        self.num_computed_tokens += num_tokens
        owners_of_rows = [sequence for sequence, chunk in self._in_flight if chunk.logit_rows]
        for sequence, chunk in batch:
            tokens = list(chunk.tokens)
            if tokens[0] < 0:
                assert owners_of_rows[-1 - tokens[0]] is sequence
                tokens[0] = SAMPLED_TOKEN
            self.model.forward(chunk, tokens, sequence.tokens[: chunk.start_position])
        was_in_flight = bool(self._in_flight)
        self._finish_step_in_flight()
        scheduler.cache_launched()
        self._in_flight = [(sequence, replace(chunk)) for sequence, chunk in batch]
        if not self.run_ahead:
            self._finish_step_in_flight()
        return bool(batch) or was_in_flight

    def _finish_step_in_flight(self):
        for sequence, chunk in self._in_flight:
            for row in range(chunk.logit_rows):
                if sequence.has_ended:
                    break
                assert len(sequence.tokens) == (
                    chunk.start_position + chunk.num_tokens - chunk.num_draft_tokens + row
                )
                self.first_token_step.setdefault(sequence, self.num_steps)
                sequence.tokens.append(SAMPLED_TOKEN)
                sequence.output.finished = len(sequence.tokens) > sequence.max_computed_tokens
                if sequence.has_ended or chunk.draft_tokens[row : row + 1] != [SAMPLED_TOKEN]:
                    break
                self.scheduler.accept_draft_token(sequence)
        self._in_flight = []
