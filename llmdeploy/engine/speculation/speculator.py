"""Decides which guesses a step checks, so that speculation pays or else costs next to nothing.

The model draws each token as it would have anyway, and a guess stands if it is that token. So
guesses change the speed, and never the text.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import accumulate
from operator import mul
from weakref import WeakKeyDictionary

from llmdeploy.engine.request import Request
from llmdeploy.engine.speculation.guesses import Drafter, Drafts, DraftToken, Record
from llmdeploy.planner.speed import StepCosts
from llmdeploy.plans.plan import ModelPlan

_ALLOWANCE = 0.01  # of all time may go to drafting that is not expected to pay
_MOST_CREDIT = 20  # in plain steps
_CAUGHT_UP = 40  # tokens of backlog
_CAUTION = 0.8  # chances lag behind the text, so a guess that would barely pay is left


class StepTimes:
    """The planner's prediction, corrected by what steps have really taken."""

    def __init__(self, network: ModelPlan) -> None:
        work = StepCosts(network)

        @cache
        def predicted(tokens: int, sequences: int, depth: int) -> float:
            return sum(work.seconds(tokens, sequences, depth, every_logit=True).values())

        self._predicted = predicted
        self._pace = 1.0
        # Corrections for steps with guesses: by their requests, and by requests and guesses.
        self._shared = defaultdict[int, float](lambda: 1.0)
        self._own = defaultdict[tuple[int, int], float](lambda: 1.0)

    def seconds(self, requests: Sequence[Request], guesses: int) -> float:
        count, depth = len(requests), sum(r.scheduled for r in requests) // len(requests)
        predicted = self._predicted(count + guesses, count, 1 << depth.bit_length())
        correction = self._shared[count] * self._own[count, guesses] if guesses else 1
        return predicted * self._pace * correction

    def add(self, requests: Sequence[Request], guesses: int, seconds: float) -> None:
        surprise = min(2, seconds / self.seconds(requests, guesses))
        self._pace *= surprise ** (0.05 if guesses else 0.3)
        if guesses:  # when one number of guesses gets dearer, so do the others
            self._shared[len(requests)] *= surprise**0.25
            self._own[len(requests), guesses] *= surprise**0.1


class Speculator:
    def __init__(self, network: ModelPlan, drafter: Drafter) -> None:
        self.drafter, self._capacity, self._times = drafter, network.capacity, StepTimes(network)
        self._overall = Record(drafter.prior)
        self._records: WeakKeyDictionary[Request, Record] = WeakKeyDictionary()
        self._unscored: WeakKeyDictionary[Request, tuple[int, Sequence[DraftToken]]] = (
            WeakKeyDictionary()
        )
        self._credit = 0.0  # seconds that may be risked
        self._round, self._drafting = 0.0, 0.0  # seconds: of one round of guesses; of all just now

    def wants(self, requests: Sequence[Request]) -> bool:
        """Whether it is worth waiting for the requests' latest tokens, in order to guess on."""
        if not self.drafter.free:
            return bool(self._lengths(requests))
        return any(
            self._chosen(requests, self.drafter.draft(self._lengths(requests), bool)).values()
        )

    def propose(
        self, requests: Sequence[Request], reserve: Callable[[Request, int], None]
    ) -> dict[Request, list[int]]:
        """`requests` are all that the step will hold, and all are decoding."""
        for request in requests:
            self._score(request)
        lengths, started = self._lengths(requests), time.perf_counter()
        steady = all(self.drafter.backlog(request) <= _CAUGHT_UP for request in lengths)
        for request, most in lengths.items():
            reserve(request, most)
        drafts = self.drafter.draft(lengths, lambda drafts: self._round_pays(requests, drafts))
        self._drafting = time.perf_counter() - started
        if steady and (rounds := max(map(len, drafts.values()), default=0)):
            self._round += (self._drafting / rounds - self._round) * (0.2 if self._round else 1)
        self._unscored.update({r: (len(r.tokens), draft) for r, draft in drafts.items()})
        chosen = self._chosen(requests, drafts)
        return {r: [guess.token for guess in drafts[r][:count]] for r, count in chosen.items()}

    def settle(self, requests: Sequence[Request], guesses: int, stood: int, seconds: float) -> None:
        """After a step for which `propose` was called. `seconds` is without the drafting."""
        self._times.add(requests, guesses, seconds)
        plain = self._times.seconds(requests, 0)
        gain = plain * (1 + stood / len(requests)) - seconds if guesses else 0
        self._credit = min(self._credit + gain - self._drafting, _MOST_CREDIT * plain)

    def earn(self, seconds: float) -> None:
        self._credit += _ALLOWANCE * seconds

    def _record(self, request: Request) -> Record:
        if request not in self._records:
            self._records[request] = Record(self._overall.chance)
        return self._records[request]

    def _score(self, request: Request) -> None:
        """Guesses that were not checked count too, as far as the text has shown."""
        start, draft = self._unscored.pop(request, (0, ()))
        for guess, token in zip(draft, request.tokens[start:], strict=False):
            for record in (self._record(request), self._overall):
                record.add(guess.kind, guess.token == token)
            if guess.token != token:
                break

    def _lengths(self, requests: Sequence[Request]) -> dict[Request, int]:
        lengths = {
            r: min(self._capacity.draft_tokens, r.runnable - 1) for r in requests if r.speculates
        }
        if not self.drafter.free and self._credit <= 0:
            lengths = {r: n for r, n in lengths.items() if self.drafter.backlog(r) <= _CAUGHT_UP}
            lengths = lengths if self._round_pays(requests, dict.fromkeys(lengths, ())) else {}
        return {request: most for request, most in lengths.items() if most > 0}

    def _chances(self, drafts: Drafts) -> dict[Request, list[float]]:
        """That each guess stands, with all before it."""
        return {
            r: list(accumulate((self._record(r).chance(g.kind) for g in d), mul))
            for r, d in drafts.items()
        }

    def _best(
        self, requests: Sequence[Request], chances: Mapping[Request, Sequence[float]], spent: float
    ) -> tuple[float, list[Request]]:
        """The most tokens a second, and the owner of each guess that gives it."""
        ranked = sorted(
            ((c, r) for r, own in chances.items() for c in own), key=lambda pair: -pair[0]
        )
        ranked = ranked[: self._capacity.steps[-1].logit_rows - len(requests)]
        tokens = accumulate((_CAUTION * c for c, _ in ranked), initial=float(len(requests)))
        rates = [
            count / (spent + self._times.seconds(requests, n)) for n, count in enumerate(tokens)
        ]
        return max(rates), [request for _, request in ranked[: rates.index(max(rates))]]

    def _chosen(self, requests: Sequence[Request], drafts: Drafts) -> dict[Request, int]:
        owners = self._best(requests, self._chances(drafts), 0)[1]
        return {request: owners.count(request) for request in drafts}

    def _round_pays(self, requests: Sequence[Request], drafts: Drafts) -> bool:
        now, spent = self._chances(drafts), self._round * max(map(len, drafts.values()), default=0)
        then = {
            r: [*own, (own or [1])[-1] * self._record(r).chance(None)] for r, own in now.items()
        }
        return (
            self._best(requests, then, spent + self._round)[0] > self._best(requests, now, spent)[0]
        )
