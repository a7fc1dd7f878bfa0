"""What a GGUF file's name says: whether it is a model, and of which quantization."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable

SHARD = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$", re.IGNORECASE)
DEFAULT_QUANTIZATION = "Q4_K_M"
# Draft heads, projectors and importance matrices are published beside the model.
_SIDECAR_KINDS = "(mtp|eagle3|dflash|dspark|imatrix)"
_SIDECAR = re.compile(rf"mmproj|^{_SIDECAR_KINDS}[-_.]", re.IGNORECASE)
_MENTIONS_SIDECAR = re.compile(rf"[-_.]{_SIDECAR_KINDS}[-_.]", re.IGNORECASE)
_QUANTIZATION = re.compile(
    r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d(?:_(?:\d|K|NL|X*[SML]))+|B?F(?:16|32)|(?:MX|NV)FP4)"
    r"(?![a-z0-9])",
    re.IGNORECASE,
)


def model_files(names: Iterable[str]) -> list[str]:
    """The GGUF files that are models, each by its first shard."""
    models = []
    for name in names:
        shard = SHARD.search(name)
        is_first = not shard or int(shard[1]) == 1
        if name.lower().endswith(".gguf") and is_first and not _SIDECAR.search(_base_name(name)):
            models.append(name)
    # X-MTP-Q8_0.gguf is a draft head beside X-Q8_0.gguf, and a whole model among its own kind.
    return _preferring(models, lambda name: not _MENTIONS_SIDECAR.search(_base_name(name)))


def files_named(models: list[str], quantization: str) -> list[str]:
    """The best matches: Q4_K_XL means UD-Q4_K_XL only where there is no plain Q4_K_XL."""
    matching = [name for name in models if is_named(name, quantization)]
    wanted_ud = quantization.upper().startswith("UD-")
    matching = _preferring(
        matching, lambda name: wanted_ud or not quantization_of(name).startswith("UD-")
    )
    matching = _preferring(matching, lambda name: _ends_with(name, quantization))
    return _preferring(matching, lambda name: "/" not in name)


def is_named(file: str, quantization: str) -> bool:
    wanted = quantization.upper()
    return _ends_with(file, wanted) or quantization_of(file) in (wanted, f"UD-{wanted}")


def quantization_of(path: str) -> str:
    """The last one in the path, since X-BF16-Q4_0.gguf was made from BF16. Empty without any."""
    found = _QUANTIZATION.findall(path)
    return found[-1].upper() if found else ""


def _ends_with(file: str, label: str) -> bool:
    """Publishers also invent labels of their own, which come last."""
    stem = SHARD.sub(".gguf", file)[: -len(".gguf")]
    return bool(re.search(rf"(^|[-./_]){re.escape(label)}$", stem, re.IGNORECASE))


def _base_name(path: str) -> str:
    return path.rpartition("/")[2]


def _preferring(names: list[str], is_better: Callable[[str], bool]) -> list[str]:
    return [name for name in names if is_better(name)] or names
