"""Which tensors each of a recipe's placement rules matches."""

import fnmatch
import time
from collections.abc import Sequence

import regex

from llmdeploy.checkpoint.tensor_names import layer_of
from llmdeploy.errors import RecipeError, suggest
from llmdeploy.spec.recipe import Rule

MAX_SECONDS = 2.0  # for all rules together, since a regex can backtrack for years


def match_rules(rules: Sequence[Rule], names: Sequence[str]) -> list[list[str]]:
    """For each rule, the tensors that it is the first to match. A rule without any is refused."""
    deadline = time.monotonic() + MAX_SECONDS
    first_rule: dict[str, int] = {}
    for i, rule in enumerate(rules):
        matched = _matches(rule, i, names, deadline)
        if not matched:
            raise RecipeError(("placement", i), f"this rule matches no tensor{_hint(rule, names)}")
        if all(name in first_rule for name in matched):
            earlier = sorted({first_rule[name] for name in matched})
            keys = ", ".join(f"placement.{number}" for number in earlier)
            problem = f"this rule is hidden: {keys} already caught all that it matches"
            raise RecipeError(("placement", i), f"{problem}, and the first match wins")
        for name in matched:
            first_rule.setdefault(name, i)
    return [[name for name in names if first_rule.get(name) == i] for i in range(len(rules))]


def describe_rule(rule: Rule) -> str:
    """As `plan` shows it: `*_exps.weight in layers 0-3,7`."""
    pattern = rule.match or rule.regex or ""
    if not rule.layers:
        return pattern
    ranges = ",".join(
        f"{first}-{last}" if last > first else str(first) for first, last in rule.layers
    )
    return f"{pattern} in layers {ranges}" if pattern else f"layers {ranges}"


def _matches(rule: Rule, index: int, names: Sequence[str], deadline: float) -> list[str]:
    names = [name for name in names if _is_in_layers(rule, name)]
    if not rule.regex:
        return [name for name in names if fnmatch.fnmatchcase(name, rule.match or "*")]
    key = ("placement", index, "regex")
    try:
        search = regex.compile(rule.regex).search
        return [name for name in names if search(name, timeout=max(deadline - time.monotonic(), 0))]
    except (regex.error, RecursionError) as error:
        raise RecipeError(key, f"not a valid regular expression: {error}") from None
    except TimeoutError:
        problem = f"matching took longer than the limit of {MAX_SECONDS:g} s"
        raise RecipeError(key, problem) from None


def _is_in_layers(rule: Rule, name: str) -> bool:
    if not rule.layers:
        return True
    layer = layer_of(name)
    return layer is not None and any(first <= layer <= last for first, last in rule.layers)


def _hint(rule: Rule, names: Sequence[str]) -> str:
    """The likely mistake in a rule that matches nothing, as the end of a message."""
    last_layer = max(layer_of(name) or 0 for name in names)
    if rule.layers and min(rule.layers)[0] > last_layer:
        return f"; the layers are 0-{last_layer}"
    if not rule.match:
        return ""
    if fnmatch.filter(names, rule.match):
        return " in those layers"
    anywhere_in_name = f"*{rule.match.strip('*')}*"
    if fnmatch.filter(names, anywhere_in_name):
        return f"; a glob covers the whole name, so did you mean '{anywhere_in_name}'?"
    if set(rule.match) & set("\\|()+^$"):
        return "; write a regular expression under `regex`"
    globs = sorted({regex.sub(r"\.\d+\.", ".*.", name) for name in names})
    return "; " + suggest(rule.match, globs)
