"""Which file of a folder is the model, for the ways in which models are published."""

import pytest

from llmdeploy import InputError
from llmdeploy.checkpoint.file_names import has_quantization
from llmdeploy.checkpoint.source import locate_source

pytestmark = pytest.mark.quick
SIDECARS = [
    *(f"{kind}-X-Q8_0.gguf" for kind in ("eagle3", "mtp", "dflash", "dspark", "mmproj")),
    "eagle3-X-Q4_K_M.gguf",
    "MTP/X-MTP-Q8_0.gguf",
    "X-DFlash-Q4_K_M.gguf",
    "X.mmproj-f16.gguf",
    "imatrix_unsloth.gguf",
    "X.imatrix.gguf",
    "X-imatrix.gguf",
    "._X-Q4_K_M.gguf",
    "adapter.safetensors",
    "original/model.safetensors",
]


def choose_among(folder, names, weights):
    """Creates empty files with these names, and returns the one that is taken as the model."""
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    return locate_source(str(folder), None, weights).file


@pytest.mark.parametrize(
    ("weights", "expected", "others"),
    [
        (None, "X-mxfp4.gguf", SIDECARS),
        ("Q8_0", "X-BF16.gguf", SIDECARS),
        ("Q8_0", "X-Q8_0.gguf", [*SIDECARS, "X-BF16.gguf"]),
        (None, "X-MTP-Q4_K_M.gguf", ["X-MTP-Q8_0.gguf", "mtp-X-Q4_K_M.gguf", "imatrix.gguf"]),
        ("Q5_K_M", "X-Q5_K_M-imatrix.gguf", ["X-Q4_K_M-imatrix.gguf"]),
        (None, "X-UD-Q4_K_M.gguf", ["X-UD-Q4_K_XL.gguf", "X-Q8_0.gguf"]),
        (None, "X-Q4_K_M.gguf", ["X-UD-Q4_K_M.gguf"]),
        ("UD-Q4_K_M", "X-UD-Q4_K_M.gguf", ["X-Q4_K_M.gguf"]),
        ("Q4_K_XL", "X-UD-Q4_K_XL.gguf", ["X-Q4_K_M.gguf"]),
        ("F16", "X-f16.gguf", ["X-BF16.gguf"]),
        ("Q4_0", "X-Q4_0.gguf", ["X-Q4_0_4_4.gguf", "X-q4_0-unquantized-F16.gguf"]),
        ("MXFP4", "X-MXFP4_MOE.gguf", ["X-Q4_K_M.gguf"]),
        (None, "Q4_K_M/X-Q4_K_M-00001-of-00002.gguf", ["Q4_K_M/X-Q4_K_M-00002-of-00002.gguf"]),
        ("Q8_0", "Q8_0/model.gguf", ["Q4_K_M/model.gguf", "X-Q2_K.gguf"]),
        ("IQ2_XXS", "UD-IQ2_XXS/X-UD-IQ2_XXS.gguf", ["UD-IQ2_M/X-UD-IQ2_M.gguf"]),
        (None, "X-F16.gguf", ["older/Y-Q4_K_M.gguf", ".cache/X-Q4_K_M.gguf"]),
        (None, None, ["model.safetensors", "X-Q4_K_M.gguf"]),
    ],
)
def test_the_model_is_picked(tmp_path, weights, expected, others):
    names = [expected, *others] if expected else others  # None stands for the safetensors.
    assert choose_among(tmp_path, names, weights) == expected


def test_an_ambiguous_choice_lists_only_the_models(tmp_path):
    with pytest.raises(InputError, match=r"model.source: X-Q4_K_M.gguf, Y-Q4_K_M.gguf$"):
        choose_among(tmp_path, [*SIDECARS, "X-Q4_K_M.gguf", "Y-Q4_K_M.gguf"], None)


def test_sidecars_alone_are_no_model(tmp_path):
    with pytest.raises(InputError, match="holds no model"):
        choose_among(tmp_path, ["eagle3-X-Q8_0.gguf", "mmproj-F16.gguf"], "Q8_0")


def test_the_type_that_a_file_was_made_from_is_not_its_own():
    assert not has_quantization("X-BF16-Q4_K_M.gguf", "BF16")
    assert not has_quantization("Q8_0/X-F16.gguf", "Q8_0")
