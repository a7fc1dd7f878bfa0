"""What applying a plan would do to a deployment that is running."""

import os
from collections import Counter
from typing import Any

from llmdeploy.deploy.planning import DesiredDeployment
from llmdeploy.deploy.records import DeploymentRecord
from llmdeploy.errors import InputError
from llmdeploy.plans.plan import Plan
from llmdeploy.plans.saved import read_plan
from llmdeploy.plans.serialization import to_saved

# The parts of a saved plan whose differences are shown key by key.
_SHOWN: Any = {
    **dict.fromkeys(("source", "adapters", "weights", "kernels", "split"), True),
    **dict.fromkeys(("serving", "speculation", "profile", "capacity"), True),
    "draft": {"source"},
    "projector": {"source"},
}


def name_clash(record: DeploymentRecord, wanted: DesiredDeployment) -> str | None:
    """Why `wanted` must not replace a deployment: it has that name only by its file's name."""
    new = wanted.plan
    if not new.default_name or not record.origin or _same_file(record.origin, wanted.origin):
        return None
    # A saved plan does not say which recipe it came from, so go by what it serves, and where.
    if any(map(_readable_plan, (record.origin, wanted.origin))):
        old = _readable_plan(record.plan_file)
        if old and _model_and_port(old) == _model_and_port(new):
            return None
    return (
        f"the deployment '{record.name}' runs {record.origin}, and {wanted.origin} has the same "
        "name only by default. To run both, give this recipe its own `name` and `serving.port`. "
        "To stop the other, add --replace."
    )


def _same_file(first: str, second: str) -> bool:
    return first == second or (
        os.path.isabs(first) and os.path.realpath(first) == os.path.realpath(second)
    )


def _model_and_port(plan: Plan) -> tuple[str, str | None, int]:
    return plan.source.location, plan.source.file, plan.serving.port


def _readable_plan(path: str | os.PathLike[str]) -> Plan | None:
    """A deployment must stay replaceable even if this release cannot read its plan."""
    try:
        return read_plan(path)
    except InputError:
        return None


def pending_changes(record: DeploymentRecord, wanted: DesiredDeployment) -> list[str]:
    """A line for each difference, or none if the deployment is up to date."""
    if record.identity == wanted.identity(read_files=False):
        return []
    old = _readable_plan(record.plan_file)
    if old is None:
        return ["its plan is lost"]
    lines = _setting_changes(old, wanted.plan) + _tensor_changes(old, wanted.plan)
    return lines or ["the model's files have changed, or the way llmdeploy plans them"]


def _setting_changes(old: Plan, new: Plan) -> list[str]:
    before = _settings(old)
    after = _settings(new)
    return [
        f"{key}: {before.get(key, 'none')} -> {after.get(key, 'none')}"
        for key in before | after
        if before.get(key) != after.get(key)
    ]


def _tensor_changes(old: Plan, new: Plan) -> list[str]:
    in_both = [name for name in new.tensors if name in old.tensors]
    lines = []
    for what in ("type", "place"):
        counts = Counter(
            (getattr(old.tensors[name], what), getattr(new.tensors[name], what)) for name in in_both
        )
        for (before, after), count in counts.items():
            if before != after:
                lines.append(f"{what} of {count} tensors: {before} -> {after}")
    return lines


def _settings(plan: Plan) -> dict[str, Any]:
    """By dotted keys. The capacity's are shown under `serving`, where a recipe states them."""
    data = to_saved(plan).model_dump(mode="json", include=_SHOWN, exclude_none=True)
    capacity = data.pop("capacity")
    del capacity["steps"], capacity["spare_pages"]
    data["serving"] |= capacity
    return _flattened(data)


def _flattened(data: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in data.items():
        if isinstance(value, dict):
            flat |= {f"{key}.{inner}": item for inner, item in _flattened(value).items()}
        else:
            flat[key] = value
    return flat
