"""The Plan: what the planner decides, and all that the runner is told. It is frozen."""

from llmdeploy.checkpoint.source import Source
from llmdeploy.plans.model_plan import ModelPlan, ProjectorPlan
from llmdeploy.spec.recipe import ServingInterface, SpeculationType
from llmdeploy.spec.values import StrictModel
from llmdeploy.units import format_bytes


class Memory(StrictModel):
    """One pool's bytes."""

    capacity: int
    weights: int = 0
    cache: int = 0
    scratch: int = 0  # a step's temporaries
    reserve: int = 0  # for Python, JAX and the driver

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.scratch + self.reserve


class RuleMatch(StrictModel):
    """The tensors that a placement rule matched."""

    rule: str
    to: str
    tensors: int
    bytes: int


class Speed(StrictModel):
    prompt: int
    depth: int
    streams: int
    prefill_tps: float
    decode_tps: float  # of all streams together
    prefill_bottleneck: str
    bottleneck: str  # of decoding


class Prediction(Speed):
    others: tuple[Speed, ...]  # at depth, and with several streams
    assumed: tuple[str, ...]  # the figures behind it that nobody has measured or published


class Plan(ModelPlan):
    """The served model's plan, with all that runs beside it and what the user is shown."""

    name: str
    default_name: bool = False  # the recipe states none, so it is the file's stem
    fits: bool
    memory: dict[str, Memory]  # by pool
    predicted: Prediction
    rules: tuple[RuleMatch, ...]
    remedies: tuple[str, ...]  # settings, each of which would make it fit
    notices: tuple[str, ...]
    profile_commits: dict[str, str]
    serving: ServingInterface
    speculation: SpeculationType | None
    draft: ModelPlan | None
    projector: ProjectorPlan | None
    digests: dict[str, str] = {}  # of the model's files on this machine, in a saved plan

    @property
    def sources(self) -> list[Source]:
        parts = (self, *self.adapters, self.draft, self.projector)
        return [part.source for part in parts if part]

    def shortfall(self) -> str:
        """The message for a plan that does not fit."""
        pools = "; ".join(
            f"{name} needs {format_bytes(pool.total)} and has {format_bytes(pool.capacity)}, "
            f"{format_bytes(pool.total - pool.capacity)} too little"
            for name, pool in self.memory.items()
            if pool.total > pool.capacity
        )
        if self.remedies:
            advice = "\n  ".join(["Any one of these would fit:", *self.remedies])
        else:
            advice = "No context, cache type or number of streams would fit. Try smaller weights."
        return f"{self.name} does not fit: {pools}.\n{advice}"
