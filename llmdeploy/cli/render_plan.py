"""Prints a Plan for a terminal."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from rich.table import Table
from rich.text import Text

from llmdeploy.arch.tensors import Role
from llmdeploy.cli.terminal import console, plain_table
from llmdeploy.plans.capacity import Capacity
from llmdeploy.plans.model_plan import Kernels
from llmdeploy.plans.plan import Memory, Plan, Prediction
from llmdeploy.plans.sites import CPU
from llmdeploy.units import format_bytes
from pallas_kernels.gemm.sizes import operand_type

_BAR_WIDTH = 56
# The character and the colour of each field of `Memory`.
_BAR_STYLES = {
    "weights": ("█", "blue"),
    "cache": ("▓", "green"),
    "scratch": ("▒", "yellow"),
    "reserve": ("░", "magenta"),
}
_ROLE_LABELS = {
    Role.ATTENTION: "attention",
    Role.FEED_FORWARD: "feed-forward",
    Role.EXPERTS: "experts",
}


def show_plan(plan: Plan) -> None:
    output = console()
    output.print(_summary(plan), "", sep="\n")
    for name, pool in plan.memory.items():
        used = f"{format_bytes(pool.total)} of {format_bytes(pool.capacity)}"
        output.print(f"{name:<6}", _memory_bar(pool), used)
        output.print(" " * 6, _memory_legend(pool))
    output.print("", _tensor_table(plan), "", sep="\n")
    if plan.rules:
        output.print(_rule_table(plan), "", sep="\n")
    if plan.model.pooling_head:
        speed = plan.predicted
        output.print(f"{speed.prefill_tps:,.0f} tokens/s, bound by {speed.prefill_bottleneck}.")
    else:
        output.print(_speed_table(plan.predicted))
    assumed = ", ".join(plan.predicted.assumed) or "nothing"
    output.print(f"Predicted for prompts of {plan.predicted.prompt} tokens. Assumed: {assumed}.")


def _summary(plan: Plan) -> Table:
    model = plan.model
    capacity = plan.capacity
    serving = plan.serving
    source = "/".join(filter(None, (plan.source.location, plan.source.file)))
    kernels = [plan.kernels]
    if CPU in plan.sites and plan.kernels.backend != CPU:
        kernels.append(plan.cpu_kernels)
    rows = {
        "Recipe": plan.name,
        "Model": f"{model.architecture}, {len(model.layers)} layers, from {source}",
        "Profile": f"{plan.profile.name}: {plan.profile.description}".removesuffix(": "),
        "Kernels": "\n".join(map(_describe_kernels, kernels)),
    }
    if plan.kernels.family == plan.profile.best_kernels:
        rows["Ever run"] = f"{plan.profile.ever_run}, on such hardware"
    if projector := plan.projector:
        rows["Images"] = (
            f"on {projector.site}, up to {projector.model.max_image_tokens:,} tokens each"
        )
    if plan.split:
        rows["Split"] = plan.split
    if plan.speculation:
        rows["Guessing"] = f"{plan.speculation}, up to {capacity.draft_tokens} tokens a step"
    address = f" on {serving.host}:{serving.port}" if serving.mode == "server" else ""
    rows["Serving"] = (
        f"{serving.mode}{address}; context {capacity.context:,}, {capacity.parallel} at once"
    )
    if head := model.pooling_head:
        result = "a score" if head.is_reranker else f"{head.output_size} values"
        rows["Pooling"] = f"{head.pooling}, to {result} for each text"
    else:
        rows["KV cache"] = _describe_cache(capacity)
    table = plain_table("", "")
    for label, text in rows.items():
        table.add_row(Text(label, "bold"), text)
    return table


def _describe_cache(capacity: Capacity) -> str:
    contexts = 10 * capacity.cache_tokens // capacity.context / 10  # rounded down
    text = (
        f"{capacity.cache_type}, {capacity.cache_tokens:,} tokens: "
        f"{contexts:,g} full context{'' if contexts == 1 else 's'}"
    )
    if capacity.host_cache_tokens:
        text += f"; {capacity.host_cache_tokens:,} more in host memory"
    return text


def _describe_kernels(kernels: Kernels) -> str:
    descriptions = {
        "cpu": f"int8 matmul and paged attention for {kernels.target}, {kernels.threads} threads",
        "pallas": f"Mosaic GPU matmul and paged attention for {kernels.target}",
        "gemm": f"fused decode, and the vendor's GEMM in {operand_type(kernels.target)}",
        "xla": f"the plain float32 reference, on {kernels.backend}",
    }
    text = f"{kernels.family}: {descriptions[kernels.family]}"
    return f"{text}; the GPUs are emulated" if kernels.backend == "emulated" else text


def _memory_bar(pool: Memory) -> Text:
    """What does not fit is red."""
    characters_per_byte = _BAR_WIDTH / max(pool.capacity, pool.total)
    bar = Text()
    used = 0
    for part, (character, colour) in _BAR_STYLES.items():
        used += getattr(pool, part)
        length = round(used * characters_per_byte) - len(bar)
        bar.append(character * length, "red" if used > pool.capacity else colour)
    return bar.append("·" * (_BAR_WIDTH - len(bar)), "dim")


def _memory_legend(pool: Memory) -> Text:
    entries = [
        Text.assemble(style, f" {part} {format_bytes(getattr(pool, part))}")
        for part, style in _BAR_STYLES.items()
        if getattr(pool, part)
    ]
    return Text("   ").join(entries)


def _tensor_table(plan: Plan) -> Table:
    """A row for each tensor outside the layers, then for each run of layers that place alike."""
    table = plain_table("Layers", "Matrices", "Place", "Size", "Types", right_aligned=[3])

    def add_row(layers: str, label: str, place: str, bytes_by_type: Counter[str]) -> None:
        types = ", ".join(type_name for type_name, _ in bytes_by_type.most_common())
        table.add_row(layers, label, place, format_bytes(bytes_by_type.total()), types)

    outside_layers = []
    groups: dict[tuple[str, str], dict[int, Counter[str]]] = defaultdict(
        lambda: defaultdict(Counter)
    )
    for name, tensor in plan.tensors.items():
        spec = plan.model.tensors.get(name)
        if spec and spec.layer is None:
            outside_layers.append((name.removesuffix(".weight"), tensor))
        elif spec and spec.layer is not None and spec.is_matrix:
            group = groups[_ROLE_LABELS[spec.role], tensor.place]
            group[spec.layer][tensor.type] += tensor.total_bytes
    for label, tensor in sorted(outside_layers, key=lambda entry: entry[0]):
        add_row("", label, tensor.place, Counter({tensor.type: tensor.total_bytes}))
    for (label, place), by_layer in sorted(groups.items()):
        for run in _consecutive_runs(by_layer):
            layers = f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0])
            add_row(layers, label, place, sum((by_layer[layer] for layer in run), Counter()))
    return table


def _consecutive_runs(numbers: Iterable[int]) -> list[list[int]]:
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return runs


def _rule_table(plan: Plan) -> Table:
    table = plain_table("Rule", "To", "Tensors", "Size", right_aligned=[2, 3])
    for rule in plan.rules:
        table.add_row(rule.rule, rule.to, str(rule.tensors), format_bytes(rule.bytes))
    return table


def _speed_table(predicted: Prediction) -> Table:
    headings = "Depth", "Streams", "Prefill tokens/s", "bound by", "Decode tokens/s", "bound by"
    table = plain_table(*headings, right_aligned=[0, 1, 2, 4])
    for speed in (predicted, *predicted.others):
        table.add_row(
            f"{speed.depth:,}",
            str(speed.streams),
            f"{speed.prefill_tps:,.0f}",
            speed.prefill_bottleneck,
            f"{speed.decode_tps:,.1f}",
            speed.bottleneck,
        )
    return table
