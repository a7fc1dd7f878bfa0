"""What makes two plans run the same model, wherever its files are and whatever computes it."""

from typing import Any

from llmdeploy.checkpoint.digests import content_digest
from llmdeploy.plans.model_plan import PlacedModel


def model_identity(plan: PlacedModel) -> dict[str, Any]:
    source = plan.source
    if source.commit:
        files = [source.location, source.commit, source.file or ""]
    else:
        folder = source.folder()
        files = sorted(content_digest(folder.fetch(name)) for name in source.header().files)
    return {"files": files, "types": {name: tensor.type for name, tensor in plan.tensors.items()}}
