"""A Plan as a file, which pins the model that it was made for."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from llmdeploy.checkpoint.digests import DIGEST_PREFIX, content_digest
from llmdeploy.errors import InputError
from llmdeploy.plans import format_1
from llmdeploy.plans.plan import Plan
from llmdeploy.plans.schema import PLAN_FORMAT, SavedPlan
from llmdeploy.plans.serialization import from_saved, to_saved
from llmdeploy.progress import log
from llmdeploy.storage import atomic_write

MAX_PLAN_BYTES = 32 << 20
# Release 0.2 pinned a file by the digest of so many samples of it.
_SAMPLES = 1024
_SAMPLE_BYTES = 1 << 16


def plan_as_json(plan: Plan) -> str:
    return to_saved(plan).model_dump_json(indent=1)


def save_plan(plan: Plan, path: Path) -> None:
    if path.exists() and path.stat().st_size and not _plan_data(path):
        raise InputError(f"{path} exists and is not a saved plan, so it is left alone")
    # Notices are about the moment of planning, and would make equal plans differ.
    pinned = plan.model_copy(update={"digests": _digests(plan), "notices": ()})
    with atomic_write(path) as partial:
        partial.write_text(plan_as_json(pinned) + "\n", encoding="utf-8")


def read_plan(name: Any) -> Plan | None:
    """None if `name` is anything but the path of a saved plan."""
    data = _plan_data(Path(name)) if isinstance(name, str | os.PathLike) else None
    if not data:
        return None
    if data["format"] not in (1, PLAN_FORMAT):
        raise InputError(
            f"{name} is a plan of format {data['format']!r:.20}; "
            f"this release reads up to {PLAN_FORMAT}"
        )
    try:
        if data["format"] == 1:
            data = _migrated(data)
        return from_saved(SavedPlan.model_validate(data))
    except ValidationError as failure:
        error = failure.errors()[0]
        problem = f"{'.'.join(map(str, error['loc']))}: {error['msg']}"
    except InputError as error:
        problem = str(error)
    raise InputError(f"{name} is a damaged plan: {problem}")


def _migrated(data: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has no schema here to check against, so damage shows as one of these errors."""
    try:
        return format_1.migrate(data)
    except KeyError as error:
        raise InputError(f"{error.args[0]}: Field required") from None
    except (ArithmeticError, AttributeError, IndexError, TypeError, ValueError) as error:
        raise InputError(f"it holds a value of the wrong kind ({error})") from None


def _plan_data(path: Path) -> dict[str, Any] | None:
    """The file's JSON, if it looks like a plan of any format."""
    try:
        if not path.is_file() or path.stat().st_size > MAX_PLAN_BYTES:
            return None
        data = json.loads(path.read_bytes())
    except OSError, ValueError, RecursionError:
        return None
    return data if isinstance(data, dict) and "format" in data else None


def check_pins(plan: Plan) -> Plan:
    """A model on the hub is pinned by its commit, and one on this machine by digests."""
    if not plan.digests:
        return plan
    if all(digest.startswith(DIGEST_PREFIX) for digest in plan.digests.values()):
        current = _digests(plan)
    else:
        log.warning(
            "This plan pins only samples of its files. To pin them whole, save it again with "
            "`llmdeploy plan OLD.json --out NEW.json`."
        )
        pinned = [path for path in local_files(plan) if str(path) in plan.digests]
        current = {str(path): _sampled_digest(path) for path in pinned}
    changed = [
        name for name in current | plan.digests if current.get(name) != plan.digests.get(name)
    ]
    if changed:
        names = ", ".join(sorted(changed))
        raise InputError(f"{names} has changed since the plan was saved; plan again")
    return plan


def local_files(plan: Plan) -> list[Path]:
    """The files of the plan's models that are not on the hub."""
    sources = [source for source in plan.sources if not source.commit]
    return sorted(
        {Path(source.location, name) for source in sources for name in source.header().files}
    )


def _digests(plan: Plan) -> dict[str, str]:
    return {str(path): content_digest(path) for path in local_files(plan)}


def _sampled_digest(path: Path) -> str:
    size = path.stat().st_size
    digest = hashlib.sha256(b"%d" % size)
    last_start = max(0, size - _SAMPLE_BYTES)
    with path.open("rb") as file:
        for start in (*range(0, last_start, max(_SAMPLE_BYTES, size // _SAMPLES)), last_start):
            digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, start))
    return digest.hexdigest()
