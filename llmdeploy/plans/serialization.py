"""Translates between a Plan and the public schema in `schema.py`, field by field."""

from collections.abc import Mapping
from typing import Any

from llmdeploy.arch.config import ModelConfig
from llmdeploy.arch.from_header import read_model_config, read_vision_config
from llmdeploy.arch.tensor_parallel import shard_model, sharded_outputs
from llmdeploy.checkpoint.adapters import Adapter, AdapterSource
from llmdeploy.checkpoint.header import Header, TensorInfo
from llmdeploy.checkpoint.source import Source
from llmdeploy.plans import schema
from llmdeploy.plans.capacity import Capacity, StepShape
from llmdeploy.plans.model_plan import Kernels, ModelPlan, PlacedTensor, ProjectorPlan
from llmdeploy.plans.plan import Memory, Plan, Prediction, RuleMatch, Speed
from llmdeploy.spec.profile import Profile


class _Fields:
    """A class whose attributes are saved as they are, given as saved_key="attribute"."""

    def __init__(self, **attributes: str) -> None:
        self._attributes = attributes

    def saved(self, inner: object) -> dict[str, Any]:
        return {key: getattr(inner, name) for key, name in self._attributes.items()}

    def restored(self, saved: object) -> dict[str, Any]:
        return {name: getattr(saved, key) for key, name in self._attributes.items()}


# fmt: off
_SOURCE = _Fields(location="location", commit="commit", file="file", convert="convert", mix="mix")
_KERNELS = _Fields(
    family="family", backend="backend", target="target", threads="threads",
    decode_threads="decode_threads", processors="processors", tiles="tiles",
    dequantized_bytes="dequantized_bytes",
)
_STEP = _Fields(tokens="tokens", sequences="sequences", logit_rows="logit_rows")
_CAPACITY = _Fields(
    context="context", parallel="parallel", cache_tokens="cache_tokens", cache_type="cache_type",
    prefix_cache="prefix_cache", draft_tokens="draft_tokens",
    bidirectional_image_tokens="bidirectional_image_tokens", spare_pages="spare_pages",
    host_cache_tokens="host_cache_tokens",
)
_TENSOR = _Fields(type="type", shape="shape", site="site", pinned="pinned", bytes="bytes")
_MODEL_PLAN = _Fields(weights="weights", split="split", layer_sites="layer_sites")
_PROJECTOR = _Fields(site="site", chunk_patches="chunk_patches", cache_type="cache_type")
_MEMORY = _Fields(
    capacity="capacity", weights="weights", cache="cache", scratch="scratch", reserve="reserve"
)
_RULE = _Fields(rule="rule", to="to", tensors="tensors", bytes="bytes")
_SPEED = _Fields(
    prompt="prompt", depth="depth", streams="streams", prefill_tps="prefill_tps",
    decode_tps="decode_tps", prefill_bottleneck="prefill_bottleneck", bottleneck="bottleneck",
)
_PLAN = _Fields(
    name="name", default_name="default_name", fits="fits", remedies="remedies", notices="notices",
    profile_commits="profile_commits", serving="serving", speculation="speculation",
    digests="digests",
)
# fmt: on


def to_saved(plan: Plan) -> schema.SavedPlan:
    predicted = _SPEED.saved(plan.predicted)
    predicted["others"] = [_SPEED.saved(speed) for speed in plan.predicted.others]
    predicted["assumed"] = plan.predicted.assumed
    fields = _PLAN.saved(plan) | _saved_model_plan(plan)
    fields |= {
        "format": schema.PLAN_FORMAT,
        "profile": plan.profile,
        "memory": {name: _MEMORY.saved(pool) for name, pool in plan.memory.items()},
        "predicted": predicted,
        "rules": [_RULE.saved(rule) for rule in plan.rules],
        "draft": _saved_model_plan(plan.draft) if plan.draft else None,
        "projector": _saved_projector(plan.projector) if plan.projector else None,
    }
    return schema.SavedPlan(**fields)


def to_saved_model_plan(plan: ModelPlan) -> schema.SavedModelPlan:
    """One language model alone, without the profile. Caches and digests use it as a stable key."""
    return schema.SavedModelPlan(**_saved_model_plan(plan))


def to_saved_projector(plan: ProjectorPlan) -> schema.SavedProjector:
    return schema.SavedProjector(**_saved_projector(plan))


def _saved_model_plan(plan: ModelPlan) -> dict[str, Any]:
    steps = [
        _STEP.saved(step) | {"images": step.image_embed_dim > 0} for step in plan.capacity.steps
    ]
    return _MODEL_PLAN.saved(plan) | {
        "source": _SOURCE.saved(plan.source),
        "kernels": _KERNELS.saved(plan.kernels),
        "adapters": [
            {"source": _SOURCE.saved(adapter.source), "scale": adapter.scale}
            for adapter in plan.adapters
        ],
        "cpu_kernels": _KERNELS.saved(plan.cpu_kernels),
        "capacity": _CAPACITY.saved(plan.capacity) | {"steps": steps},
        "model": {
            "metadata": dict(sorted(plan.model.metadata.items())),
            "mtp_layer": plan.model.has_mtp_layer,
            "sharded": sharded_outputs(plan.model),
        },
        "tensors": {name: _TENSOR.saved(tensor) for name, tensor in plan.tensors.items()},
    }


def _saved_projector(plan: ProjectorPlan) -> dict[str, Any]:
    return _PROJECTOR.saved(plan) | {
        "source": _SOURCE.saved(plan.source),
        "kernels": _KERNELS.saved(plan.kernels),
        "metadata": dict(sorted(plan.model.metadata.items())),
        "max_image_tokens": plan.model.max_image_tokens,
        "head_dim_multiple": plan.model.head_dim_multiple,
        "tensors": {name: _TENSOR.saved(tensor) for name, tensor in plan.tensors.items()},
    }


def from_saved(saved: schema.SavedPlan) -> Plan:
    """Needs none of the model's files. Raises InputError if the model contradicts its tensors."""
    served = _restored_model_plan(saved, saved.profile)
    projector = None
    if saved.projector:
        projector = _restored_projector(saved.projector, served.model, saved.profile)
    predicted = Prediction(
        **_SPEED.restored(saved.predicted),
        others=tuple(Speed(**_SPEED.restored(speed)) for speed in saved.predicted.others),
        assumed=tuple(saved.predicted.assumed),
    )
    return Plan(
        **dict(served),
        **_PLAN.restored(saved),
        memory={name: Memory(**_MEMORY.restored(pool)) for name, pool in saved.memory.items()},
        predicted=predicted,
        rules=tuple(RuleMatch(**_RULE.restored(rule)) for rule in saved.rules),
        draft=_restored_model_plan(saved.draft, saved.profile) if saved.draft else None,
        projector=projector,
    )


def _restored_model_plan(saved: schema.SavedModelPlan, profile: Profile) -> ModelPlan:
    header = _header("its model", saved.model.metadata, saved.tensors)
    model = read_model_config(header, with_mtp_layer=saved.model.mtp_layer, refuse_unread=False)
    if saved.split in ("tensor", "expert"):
        model = shard_model(
            model,
            tp_size=len(profile.cards),
            expert_parallel=saved.split == "expert",
            allowed=set(saved.model.sharded),
        )
    steps = tuple(
        StepShape(
            **_STEP.restored(step), image_embed_dim=model.image_embed_dim if step.images else 0
        )
        for step in saved.capacity.steps
    )
    return ModelPlan(
        **_MODEL_PLAN.restored(saved),
        source=Source(**_SOURCE.restored(saved.source)),
        profile=profile,
        kernels=Kernels(**_KERNELS.restored(saved.kernels)),
        adapters=tuple(
            Adapter(AdapterSource(**_SOURCE.restored(adapter.source)), adapter.scale)
            for adapter in saved.adapters
        ),
        cpu_kernels=Kernels(**_KERNELS.restored(saved.cpu_kernels)),
        capacity=Capacity(**_CAPACITY.restored(saved.capacity), steps=steps),
        model=model,
        tensors=_restored_tensors(saved.tensors),
    )


def _restored_projector(
    saved: schema.SavedProjector, language_model: ModelConfig, profile: Profile
) -> ProjectorPlan:
    model = read_vision_config(
        _header("its projector", saved.metadata, saved.tensors),
        language_model,
        max_image_tokens=saved.max_image_tokens,
        head_dim_multiple=saved.head_dim_multiple,
    )
    return ProjectorPlan(
        **_PROJECTOR.restored(saved),
        source=Source(**_SOURCE.restored(saved.source)),
        profile=profile,
        kernels=Kernels(**_KERNELS.restored(saved.kernels)),
        model=model,
        tensors=_restored_tensors(saved.tensors),
        layer_sites=(saved.site,) * len(model.layers),
    )


def _restored_tensors(saved: Mapping[str, schema.SavedTensor]) -> dict[str, PlacedTensor]:
    tensors = {}
    for name, tensor in saved.items():
        fields = _TENSOR.restored(tensor)
        fields["shape"] = tuple(tensor.shape)
        tensors[name] = PlacedTensor(**fields)
    return tensors


def _header(
    name: str, metadata: dict[str, Any], tensors: Mapping[str, schema.SavedTensor]
) -> Header:
    """As much of the model's GGUF header as its blocks are read from."""
    infos = {
        tensor_name: TensorInfo(tuple(tensor.shape), tensor.type, file="", offset=0)
        for tensor_name, tensor in tensors.items()
    }
    return Header(name, metadata, infos)
