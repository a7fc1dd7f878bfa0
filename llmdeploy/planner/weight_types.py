"""Whether a plan's kernels can compute with a weight type."""

from __future__ import annotations

from llmdeploy.plans.plan import ModelPlan
from pallas_kernels.format_limits import unmet_need
from pallas_kernels.formats import FORMATS


def type_problem(type_name: str, network: ModelPlan) -> str | None:
    """The end of a message, or None. The planner may move any tensor to the CPU's kernels."""
    if type_name not in FORMATS:
        return f"which is not supported; llmdeploy runs {', '.join(FORMATS)}"
    fmt = FORMATS[type_name]
    for family in (network.kernels.family, network.cpu_kernels.family):
        if need := unmet_need(fmt, family):
            remedy = "" if unmet_need(fmt, "xla") else ". Set `kernels: xla` to run it slowly"
            return f"which the {family} kernels cannot run: they need {need}{remedy}"
    return None
