"""The settings of a mixture of experts' router. Imports no JAX."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Router:
    """The rule that turns a router's logits into a choice of experts and their weights."""

    top_k: int  # experts for each token
    sigmoid: bool = False  # if true a sigmoid turns logits into weights, and otherwise a softmax
    normalized: bool = True  # if true, the chosen experts' weights are divided by their sum
    scale: float = 1.0  # multiplies the weights last
    # In DeepSeek-V3's grouped top-k, the experts form `num_groups` equal groups. A group ranks by
    # the sum of its two best experts, and only the best `top_k_groups` groups can be chosen from.
    num_groups: int = 1
    top_k_groups: int = 1
