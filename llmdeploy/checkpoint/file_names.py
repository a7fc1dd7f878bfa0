"""What a GGUF file's name says: whether the file is a model, and which quantization it has."""

import re
from collections.abc import Callable, Iterable

SHARD_SUFFIX = re.compile(r"-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf$", re.IGNORECASE)
DEFAULT_QUANTIZATION = "Q4_K_M"
_UNSLOTH_DYNAMIC = "UD-"  # Unsloth's own mixes have this before their label, as in UD-Q4_K_XL.
# A sidecar is a GGUF file that is published beside a model: a draft head, a projector or an
# importance matrix.
_SIDECAR_KINDS = "(mtp|eagle3|dflash|dspark|imatrix)"
_SIDECAR = re.compile(rf"mmproj|^{_SIDECAR_KINDS}[-_.]", re.IGNORECASE)
_POSSIBLE_SIDECAR = re.compile(rf"[-_.]{_SIDECAR_KINDS}[-_.]", re.IGNORECASE)
_QUANTIZATION_LABEL = re.compile(
    r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d(?:_(?:\d|K|NL|X*[SML]))+|B?F(?:16|32)|(?:MX|NV)FP4)"
    r"(?![a-z0-9])",
    re.IGNORECASE,
)


def model_files(paths: Iterable[str]) -> list[str]:
    """Returns the GGUF files that are models. A sharded model is listed by its first shard."""
    models = []
    for path in paths:
        shard = SHARD_SUFFIX.search(path)
        is_later_shard = shard and int(shard["number"]) != 1
        is_sidecar = _SIDECAR.search(_base_name(path))
        if path.lower().endswith(".gguf") and not is_later_shard and not is_sidecar:
            models.append(path)
    # Beside X-Q8_0.gguf, X-MTP-Q8_0.gguf is a draft head. If all files are named like that, they
    # are whole models.
    return _prefer(models, lambda path: not _POSSIBLE_SIDECAR.search(_base_name(path)))


def files_with_quantization(models: list[str], quantization: str) -> list[str]:
    """Returns the files whose names match the quantization best."""
    matches = [path for path in models if has_quantization(path, quantization)]
    if not quantization.upper().startswith(_UNSLOTH_DYNAMIC):
        # Q4_K_XL means UD-Q4_K_XL only if there is no plain Q4_K_XL.
        matches = _prefer(
            matches, lambda path: not quantization_label(path).startswith(_UNSLOTH_DYNAMIC)
        )
    matches = _prefer(matches, lambda path: _ends_with_label(path, quantization))
    return _prefer(matches, lambda path: "/" not in path)


def has_quantization(path: str, quantization: str) -> bool:
    """Tells whether the file's name says that it has this quantization."""
    label = quantization.upper()
    if _ends_with_label(path, label):  # This also finds the labels that publishers invent.
        return True
    return quantization_label(path) in (label, _UNSLOTH_DYNAMIC + label)


def quantization_label(path: str) -> str:
    """Returns the last label in the path, or "". X-BF16-Q4_0.gguf is Q4_0, made from BF16."""
    labels = _QUANTIZATION_LABEL.findall(path)
    return labels[-1].upper() if labels else ""


def _ends_with_label(path: str, label: str) -> bool:
    stem = SHARD_SUFFIX.sub(".gguf", path)[: -len(".gguf")]
    return bool(re.search(rf"(^|[-./_]){re.escape(label)}$", stem, re.IGNORECASE))


def _base_name(path: str) -> str:
    return path.rpartition("/")[2]


def _prefer(paths: list[str], is_preferred: Callable[[str], bool]) -> list[str]:
    """Returns the preferred paths, or all paths if none is preferred."""
    return [path for path in paths if is_preferred(path)] or paths
