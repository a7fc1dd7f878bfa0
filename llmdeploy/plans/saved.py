"""A Plan as a file, which pins the model that it was made for."""

from __future__ import annotations

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from llmdeploy.checkpoint.digests import DIGEST_PREFIX, content_digest
from llmdeploy.errors import InputError
from llmdeploy.plans.plan import PLAN_FORMAT, Plan
from llmdeploy.progress import log
from llmdeploy.storage import replacing

MAX_PLAN_BYTES = 32 << 20
_SAMPLES, _SAMPLE_BYTES = 1024, 1 << 16


def save_plan(plan: Plan, path: Path) -> None:
    if path.exists() and path.stat().st_size and not _plan_data(path):
        raise InputError(f"{path} exists and is not a saved plan, so it is left alone")
    # Notices are about the moment of planning, and would make equal plans differ.
    pinned = plan.model_copy(update={"digests": _digests(plan), "notices": ()})
    with replacing(path) as partial:
        partial.write_text(pinned.model_dump_json(indent=1) + "\n", encoding="utf-8")


def read_plan(name: Any) -> Plan | None:
    """None if `name` is anything but the path of a saved plan."""
    if not isinstance(name, str | os.PathLike) or not (data := _plan_data(Path(name))):
        return None
    if data["format"] != PLAN_FORMAT:
        raise InputError(
            f"{name} is a plan of format {data['format']!r:.20}; this release reads {PLAN_FORMAT}"
        )
    try:
        return Plan.model_validate(data)
    except ValidationError as failure:
        error = failure.errors()[0]
        raise InputError(
            f"{name} is a damaged plan: {'.'.join(map(str, error['loc']))}: {error['msg']}"
        ) from None


def check_pins(plan: Plan) -> Plan:
    """A model on the hub is pinned by its commit, and one on this machine by digests."""
    if not plan.digests:
        return plan
    if all(digest.startswith(DIGEST_PREFIX) for digest in plan.digests.values()):
        now = _digests(plan)
    else:
        log.warning(
            "This plan pins only samples of its files. To pin them whole, save it again with "
            "`llmdeploy plan OLD.json --out NEW.json`."
        )
        pinned = (path for path in local_files(plan) if str(path) in plan.digests)
        now = {str(path): _sampled_digest(path) for path in pinned}
    if changed := [name for name in now | plan.digests if now.get(name) != plan.digests.get(name)]:
        names = ", ".join(sorted(changed))
        raise InputError(f"{names} has changed since the plan was saved; plan again")
    return plan


def _plan_data(path: Path) -> dict[str, Any] | None:
    try:
        if not path.is_file() or path.stat().st_size > MAX_PLAN_BYTES:
            return None
        data = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    return data if isinstance(data, dict) and "format" in data else None


def local_files(plan: Plan) -> list[Path]:
    own = (source for source in plan.sources if not source.commit)
    return sorted({Path(source.location, name) for source in own for name in source.header().files})


def _digests(plan: Plan) -> dict[str, str]:
    return {str(path): content_digest(path) for path in local_files(plan)}


def _sampled_digest(path: Path) -> str:
    """What plans saved by release 0.2 hold, for each file with tensors."""
    size = path.stat().st_size
    digest, last = hashlib.sha256(b"%d" % size), max(0, size - _SAMPLE_BYTES)
    with path.open("rb") as file:
        for start in (*range(0, last, max(_SAMPLE_BYTES, size // _SAMPLES)), last):
            digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, start))
    return digest.hexdigest()
