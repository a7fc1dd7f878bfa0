"""The speeds that a Plan reports, and the figures behind them that are only assumed."""

from llmdeploy.planner.speed import StepCosts
from llmdeploy.plans.model_plan import ModelPlan
from llmdeploy.plans.plan import Prediction
from llmdeploy.plans.sites import CPU, cards_of

# The headline prediction is for one stream of these lengths.
_PROMPT_TOKENS = 512
_ANSWER_TOKENS = 64
_DEPTHS = (4096, 32768)


def predict(plan: ModelPlan) -> Prediction:
    costs = StepCosts(plan)
    if plan.model.pooling_head:  # it only prefills
        speed = costs.speed(min(_PROMPT_TOKENS, plan.capacity.context), 0, depth=0, streams=1)
        fields = dict(speed) | {"decode_tps": 0.0, "bottleneck": ""}
        return Prediction(**fields, others=(), assumed=_assumptions(plan))
    deepest = max(0, plan.capacity.context - _PROMPT_TOKENS - _ANSWER_TOKENS)
    depths = sorted({min(deepest, depth) for depth in _DEPTHS} - {0})
    others = [costs.speed(_PROMPT_TOKENS, _ANSWER_TOKENS, depth, streams=1) for depth in depths]
    if plan.capacity.parallel > 1:
        streams = plan.capacity.parallel
        others.append(costs.speed(_PROMPT_TOKENS, _ANSWER_TOKENS, depth=0, streams=streams))
    headline = costs.speed(_PROMPT_TOKENS, _ANSWER_TOKENS, depth=0, streams=1)
    return Prediction(**dict(headline), others=tuple(others), assumed=_assumptions(plan))


def _assumptions(plan: ModelPlan) -> tuple[str, ...]:
    profile = plan.profile
    figures = {}
    if CPU in plan.sites:
        figures["the CPU's matrix rate"] = profile.host.matrix_int8
        figures["the host's bandwidth"] = profile.host.bandwidth
    if plan.sites != [CPU]:
        card = profile.cards[cards_of(plan.sites[-1], profile)[0]]
        figures["the GPU kernels' efficiency"] = None
        figures["the GPU's bandwidth"] = card.bandwidth
        figures["its matrix rate"] = card.matrix_16bit
        if CPU in plan.sites or any(tensor.pinned for tensor in plan.tensors.values()):
            figures["the link's rate"] = profile.link.bandwidth
    if plan.split:
        figures["the rate between GPUs"] = profile.link.peers
    return tuple(
        name for name, figure in figures.items() if not figure or figure.basis == "assumed"
    )
