"""What makes two plans run the same model, wherever its files are and whatever computes it."""

from __future__ import annotations

from typing import Any

from llmdeploy.checkpoint.digests import content_digest
from llmdeploy.plans.plan import ModelPlan, ProjectorPlan


def model_identity(model: ModelPlan | ProjectorPlan) -> dict[str, Any]:
    source = model.source
    if source.commit:
        files = [source.location, source.commit, source.file or ""]
    else:
        files = sorted(content_digest(source.folder().fetch(f)) for f in source.header().files)
    return {"files": files, "types": {name: t.type for name, t in model.tensors.items()}}
