"""Which tensors each placement rule catches."""

from __future__ import annotations

import fnmatch
import time
from collections.abc import Collection, Sequence

import regex

from llmdeploy.arch.config import layer_of
from llmdeploy.errors import RecipeError, suggest
from llmdeploy.spec.recipe import Rule

MAX_SECONDS = 2.0  # for all rules together: a regex can backtrack for years


def catch(rules: Sequence[Rule], names: Collection[str]) -> list[list[str]]:
    """For each rule, the tensors that it is the first to match."""
    deadline, owner = time.monotonic() + MAX_SECONDS, dict[str, int]()
    for i, rule in enumerate(rules):
        if not (matched := _matches(rule, i, names, deadline)):
            raise RecipeError(("placement", i), f"this rule matches no tensor{_hint(rule, names)}")
        if all(name in owner for name in matched):
            earlier = ", ".join(f"placement.{n}" for n in sorted({owner[m] for m in matched}))
            problem = f"this rule is hidden: {earlier} already caught all that it matches"
            raise RecipeError(("placement", i), f"{problem}, and the first match wins")
        owner = dict.fromkeys(matched, i) | owner
    return [[name for name in names if owner.get(name) == i] for i in range(len(rules))]


def _matches(rule: Rule, i: int, names: Collection[str], deadline: float) -> list[str]:
    key = ("placement", i, "regex" if rule.regex else "match")
    if rule.layers:
        layers = ((name, layer_of(name)) for name in names)
        names = [
            n for n, at in layers if at is not None and any(a <= at <= b for a, b in rule.layers)
        ]
    if not rule.regex:
        return [name for name in names if fnmatch.fnmatchcase(name, rule.match or "*")]
    try:
        search = regex.compile(rule.regex).search
        return [name for name in names if search(name, timeout=max(deadline - time.monotonic(), 0))]
    except (regex.error, RecursionError) as error:
        raise RecipeError(key, f"not a valid regular expression: {error}") from None
    except TimeoutError:
        raise RecipeError(
            key, f"matching took longer than the limit of {MAX_SECONDS:g} s"
        ) from None


def _hint(rule: Rule, names: Collection[str]) -> str:
    last = max(layer_of(name) or 0 for name in names)
    if rule.layers and min(rule.layers)[0] > last:
        return f"; the layers are 0-{last}"
    if not rule.match:
        return ""
    if fnmatch.filter(names, rule.match):
        return " in those layers"
    if fnmatch.filter(names, wider := f"*{rule.match.strip('*')}*"):
        return f"; a glob covers the whole name, so did you mean '{wider}'?"
    if set(rule.match) & set("\\|()+^$"):
        return "; write a regular expression under `regex`"
    return "; " + suggest(rule.match, sorted({regex.sub(r"\.\d+\.", ".*.", n) for n in names}))
