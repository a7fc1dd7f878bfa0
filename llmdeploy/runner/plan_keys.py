"""Turns a ModelPlan into keys. Each must come out the same in every process."""

import hashlib
import json

from llmdeploy.plans.model_identity import model_identity
from llmdeploy.plans.model_plan import ModelPlan, ProjectorPlan
from llmdeploy.plans.serialization import to_saved_model_plan, to_saved_projector

# Paths and CPU kernels may differ between the hosts of a cluster, but these may not.
_FIELDS_EQUAL_ON_ALL_HOSTS = {"model", "weights", "tensors", "capacity", "split", "layer_sites"}


def model_plan_key(plan: ModelPlan) -> str:
    """Returns all that can change the plan's compiled steps, for the keys of caches on disk.

    It leaves out what a whole Plan adds to a ModelPlan, such as the port to serve on.
    """
    return to_saved_model_plan(plan).model_dump_json() + plan.profile.model_dump_json()


def projector_key(plan: ProjectorPlan) -> str:
    return to_saved_projector(plan).model_dump_json()


def cluster_digest(plan: ModelPlan) -> bytes:
    """Returns a digest of all that the hosts of a cluster must agree on.

    It covers the model's files, because two fine-tunes of one model have the same plan, and
    mixing their layers would give nonsense.
    """
    fields = to_saved_model_plan(plan).model_dump_json(include=_FIELDS_EQUAL_ON_ALL_HOSTS)
    files = json.dumps(model_identity(plan))
    return hashlib.sha256((fields + files).encode()).digest()
