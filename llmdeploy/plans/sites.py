"""The names of a machine's parts in a Plan.

A site computes: `cpu`, one GPU such as `gpu:0`, or `gpus` for all of them under tensor parallelism.
A pool is memory: a GPU's, which has the GPU's name, or a host's.
"""

from llmdeploy.spec.profile import Profile

CPU = "cpu"
GPU = "gpu:0"
ALL_GPUS = "gpus"
HOST = "host"


def cards_of(site: str, profile: Profile) -> range:
    """The numbers of a site's GPUs."""
    if site == CPU:
        return range(0)
    if site == ALL_GPUS:
        return range(len(profile.cards))
    number = int(site.removeprefix("gpu:"))
    return range(number, number + 1)


def host_pool(rank: int) -> str:
    return f"{HOST}:{rank}" if rank else HOST


def pools_of(site: str, profile: Profile, pinned: bool = False) -> list[str]:
    """Where each device of a site holds its data. `pinned` data stays in its host's memory."""
    if site == CPU:
        return [HOST]
    if pinned:
        return [host_pool(profile.rank_of_gpu(card)) for card in cards_of(site, profile)]
    return [f"gpu:{card}" for card in cards_of(site, profile)]
