"""For `makers.py`: what some models have beside their own weights. It needs torch."""

import runpy
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image

from tests.kit.makers_models import IMAGE_GRID, IMAGE_START, TOKENS, random_pixels


def add_projector(model, folder: Path) -> None:
    """Leaves NAME.mmproj.gguf, and NAME.image.npy: the last logits, with an image among TOKENS."""
    import convert_hf_to_gguf as script

    half = [0.5] * 3
    processor = transformers.Qwen2VLImageProcessor(patch_size=16, image_mean=half, image_std=half)
    processor.save_pretrained(folder)
    output = f"{folder}.mmproj.gguf"
    with mock.patch(
        "sys.argv", ["", str(folder), "--mmproj", "--outtype", "f32", "--outfile", output]
    ):
        script.main()
    image = processor(Image.fromarray(random_pixels()), do_resize=False, return_tensors="pt")
    image_id = model.config.image_token_id = 3  # which TOKENS lacks
    placeholders = [image_id] * (IMAGE_GRID[0] * IMAGE_GRID[1])
    ids = torch.tensor([TOKENS[:IMAGE_START] + placeholders + TOKENS[IMAGE_START:]])
    result = model(ids, mm_token_type_ids=(ids == image_id).int(), use_cache=False, **image)
    np.save(f"{folder}.image.npy", result.logits[0, -1].numpy())


def add_adapter(model, folder: Path) -> None:
    """Leaves PEFT's NAME.lora/, and its logits as NAME.lora.npy. It changes `model`.

    NAME.lora.gguf is llama.cpp's conversion, which knows only one alpha.
    """
    import convert_hf_to_gguf as script
    import peft

    is_plain = "Llama" in type(model).__name__
    options = {} if is_plain else {"use_rslora": True, "alpha_pattern": {"down_proj": 3}}
    config = peft.LoraConfig(
        r=8,
        lora_alpha=4,
        rank_pattern={"o_proj": 1},
        target_modules="all-linear",
        init_lora_weights=False,
        **options,
    )
    adapted = peft.get_peft_model(model, config).eval()
    adapted.save_pretrained(f"{folder}.lora", save_embedding_layers=False)
    logits = adapted(torch.tensor([TOKENS]), use_cache=False).logits[0]
    np.save(f"{folder}.lora.npy", logits.numpy())
    if is_plain:
        arguments = ["", f"{folder}.lora", "--base", str(folder), "--outtype", "f32"]
        with mock.patch.object(sys, "argv", [*arguments, "--outfile", f"{folder}.lora.gguf"]):
            path = Path(script.__file__).with_name("convert_lora_to_gguf.py")
            runpy.run_path(str(path), run_name="__main__")
