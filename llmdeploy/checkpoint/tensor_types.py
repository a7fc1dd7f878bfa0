"""Works out the type that each tensor has under a recipe's `quantization`, from headers alone."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from gguf import LlamaFileType

from llmdeploy.checkpoint.file_names import has_quantization
from llmdeploy.checkpoint.header import Header
from llmdeploy.checkpoint.mixes import (
    FALLBACK_TYPES,
    FLOAT_TYPES,
    MIX_BASE_TYPES,
    mix_types,
    type_that_fits,
)
from llmdeploy.checkpoint.tensor_names import ROUTER, is_quantizable
from llmdeploy.errors import RecipeError, suggest
from llmdeploy.spec.recipe import Override, Quantization
from pallas_kernels.format_limits import unmet_requirement
from pallas_kernels.formats import FORMATS

_WEIGHTS_KEY = ("quantization", "weights")
_OVERRIDES_KEY = ("quantization", "overrides")


def mix_to_apply(stored: Header, file: str | None, weights: str | None) -> str | None:
    """Returns `weights`, or None if the file's name or metadata says that it has that mix."""
    if file and weights and has_quantization(file, weights):
        return None
    return None if weights == _stored_mix(stored) else weights


def choose_tensor_types(
    stored: Header, quantization: Quantization, *, mix: str | None, is_safetensors: bool
) -> dict[str, str]:
    """Returns every tensor's type: that of an override, or of the mix, or else the stored one."""
    if mix and mix not in MIX_BASE_TYPES:
        problem = f"{mix} is neither stored nor made here; {suggest(mix, MIX_BASE_TYPES)}"
        raise RecipeError(_WEIGHTS_KEY, problem)
    matrix_shapes = {
        name: info.shape
        for name, info in stored.tensors.items()
        if is_quantizable(name, info.shape)
    }
    requested_types = mix_types(mix, matrix_shapes) if mix and matrix_shapes else {}
    requested_types |= _override_types(quantization.overrides, matrix_shapes)

    types = {name: info.type for name, info in stored.tensors.items()}
    for name, requested_type in requested_types.items():
        new_type = type_that_fits(requested_type, num_columns=matrix_shapes[name][-1])
        if types[name] not in (new_type, *FLOAT_TYPES) and not quantization.requantize:
            raise RecipeError(
                _WEIGHTS_KEY if mix else _OVERRIDES_KEY,
                f"{stored.name} is already quantized ({_stored_mix(stored) or types[name]}), and "
                "quantizing it again loses accuracy. Start from a 16-bit model, or set "
                "quantization.requantize: true",
            )
        types[name] = new_type
    if is_safetensors:
        # llama.cpp needs norms and biases in F32, and should be able to run the converted file.
        # Its converter gives routers that type too.
        routers = [name for name in matrix_shapes if ROUTER in name and name not in requested_types]
        types |= dict.fromkeys(routers, "F32")
        types |= {name: "F32" for name in stored.tensors if name not in matrix_shapes}
    return types


def _override_types(overrides: Sequence[Override], matrices: Collection[str]) -> dict[str, str]:
    types: dict[str, str] = {}
    # They are applied from the last to the first, so that the first match wins.
    for index, override in reversed(list(enumerate(overrides))):
        key = (*_OVERRIDES_KEY, index)
        matches = [name for name in matrices if fnmatchcase(name, override.match)]
        if not matches:
            raise RecipeError((*key, "match"), f"'{override.match}' matches no matrix")
        if override.type not in FALLBACK_TYPES:
            problem = (
                f"{override.type} is not made here; expected one of: {', '.join(FALLBACK_TYPES)}"
            )
            raise RecipeError((*key, "type"), problem)
        if need := unmet_requirement(FORMATS[override.type], "quantizer"):
            problem = f"{override.type} is not made here: the quantizer needs {need}"
            raise RecipeError((*key, "type"), problem)
        types |= dict.fromkeys(matches, override.type)
    return types


def _stored_mix(header: Header) -> str | None:
    """Returns the mix that `general.file_type` states: Q4_K_M for MOSTLY_Q4_K_M."""
    names = {file_type.value: file_type.name.split("_", 1)[-1] for file_type in LlamaFileType}
    number = header.metadata.get("general.file_type")
    return names.get(number) if type(number) is int else None
