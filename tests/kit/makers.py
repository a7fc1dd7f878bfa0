"""Has transformers make tiny random models, and llama.cpp's own script convert them.

    python -m tests.kit.makers LLAMA_CPP_SOURCE FOLDER [NAME...]

It needs torch and transformers, and uses nothing of llmdeploy. Without names, it reads them from
its input, and answers each with a line. For each model of `makers_models.py` it leaves:

    NAME/           the checkpoint, as publishers store it
    NAME.resaved/   the same, with transformers' present config.json and names of tensors
    NAME.gguf       llama.cpp's conversion, in F32
    NAME.npy        transformers' output for TOKENS. It is written last
"""

import contextlib
import json
import logging
import sys
import traceback
from pathlib import Path
from unittest import mock

import numpy as np
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.kit.makers_extras import add_adapter, add_projector
from tests.kit.makers_models import (
    MODELS,
    TOKENS,
    VOCAB_SIZE,
    WITH_ADAPTER,
    WITH_PROJECTOR,
    TinyModel,
)

_ENCODERS = ("Bert", "XLMRoberta", "NomicBert")
_YES_AND_NO = [VOCAB_SIZE - 1, VOCAB_SIZE - 2]


def make(name: str, output: Path) -> None:
    tiny = MODELS[name]
    folder = output / name
    torch.manual_seed(0)
    model_class = getattr(transformers, tiny.model_class)
    identity = {"model_type": model_class.config_class.model_type}
    config = identity | {"architectures": [tiny.model_class]} | tiny.config
    _write_json(folder / "config.json", config)
    hf_config = model_class.config_class.from_pretrained(folder)
    model = model_class._from_config(hf_config, attn_implementation="eager").float().eval()
    _randomize_constants(model)
    packed = _pack_experts(model) if tiny.mxfp4 else {}
    sizes = [tiny.config.get("hidden_size"), *tiny.dense_sizes]
    dense = [0.06 * torch.randn(sizes[i + 1], sizes[i]) for i in range(len(tiny.dense_sizes))]

    resaved = output / f"{name}.resaved"
    model.save_pretrained(resaved, save_original_format=False)
    model.save_pretrained(folder)
    if packed:
        config["quantization_config"] = {"quant_method": "mxfp4"}
    _write_json(folder / "config.json", config)
    _store_as_published(folder / "model.safetensors", tiny, model, packed)
    for each in (folder, resaved):
        _write_tokenizer(each, is_wordpiece=tiny.model_class.startswith(_ENCODERS))
        if tiny.pooling:
            _write_modules(each, tiny.pooling, dense)
    _convert(folder, output / f"{name}.gguf", tiny, config)
    result = _run(model, tiny, dense)
    if name in WITH_PROJECTOR:
        add_projector(model, folder)
    if name in WITH_ADAPTER:
        add_adapter(model, folder)
    np.save(output / f"{name}.npy", result.numpy())


def _randomize_constants(model) -> None:
    """Norms, biases and some routers start as constants, which would hide mistakes."""
    for values in model.state_dict().values():
        if values.is_floating_point() and (values.ndim == 1 or not values.any()):
            values += 0.1 * torch.randn_like(values)
    if type(model).__name__.startswith("Gemma4"):
        # It does not scale its scores. With norms near 1, they would magnify every rounding error.
        for name, values in model.state_dict().items():
            if name.endswith("q_norm.weight"):
                values *= 0.2


def _pack_experts(model) -> dict[str, torch.Tensor]:
    """Returns random MXFP4 tensors, and gives the model's experts their values."""
    packed = {}
    for name, values in model.state_dict().items():
        if ".experts." in name and values.ndim == 3:
            num_experts, inputs, outputs = values.shape
            shape = (num_experts, outputs, inputs // 32)
            blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            scales = torch.randint(120, 123, shape, dtype=torch.uint8)
            values.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
            packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    return packed


def _run(model, tiny: TinyModel, dense: list[torch.Tensor]) -> torch.Tensor:
    """Logits [tokens, vocabulary], an embedding of length 1, or each label's raw score."""
    result = model(torch.tensor([TOKENS]), use_cache=False)
    if tiny.output == "embedding":
        hidden = result.last_hidden_state[0]
        vector = {"mean": hidden.mean(0), "cls": hidden[0], "lasttoken": hidden[-1]}[tiny.pooling]
        for matrix in dense:
            vector = matrix @ vector
        return vector / vector.norm()
    if tiny.output == "scores" and tiny.model_class.endswith("ForCausalLM"):
        return result.logits[0, -1, _YES_AND_NO]
    return result.logits[0]


def _store_as_published(path: Path, tiny: TinyModel, model, packed: dict) -> None:
    """Packs or transposes the experts, and adds an MTP layer that is made from the last layer."""
    tensors = load_file(path)
    tensors = {name: tensors[name] for name in tensors if f"{name}_blocks" not in packed} | packed
    if tiny.model_class.startswith("Qwen3VLMoe"):
        for name, values in model.state_dict().items():
            if ".experts." in name:
                tensors[name] = values.mT.contiguous()
    if tiny.mtp:
        config = model.config.get_text_config()
        if tiny.model_class.startswith("Qwen"):
            layer, prefix = "mtp.layers.0.", "mtp."
            projection, *norms = "fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"
        else:
            layer = prefix = f"model.layers.{config.num_hidden_layers}."
            projection, *norms = "eh_proj", "enorm", "hnorm", "shared_head.norm"
        for name, values in list(tensors.items()):
            if rest := name.partition(f".layers.{config.num_hidden_layers - 1}.")[2]:
                tensors[layer + rest] = values.flip(0)
        size = config.hidden_size
        tensors[f"{prefix}{projection}.weight"] = 0.06 * torch.randn(size, 2 * size)
        tensors |= {f"{prefix}{norm}.weight": torch.rand(size) for norm in norms}
    save_file(tensors, path, metadata={"format": "pt"})


def _write_tokenizer(folder: Path, *, is_wordpiece: bool) -> None:
    letters = "abcdefghijklmnopqrstuvwxyz"
    pairs = [(first, second) for first in letters for second in letters]
    if is_wordpiece:
        roles = {
            f"{role}_token": f"[{role.upper()}]" for role in ["pad", "unk", "cls", "sep", "mask"]
        }
        tokens = [*roles.values(), *letters, *(f"##{letter}" for letter in letters)]
        tokens = [*tokens, *map("".join, pairs)][:VOCAB_SIZE]
        vocabulary = {token: index for index, token in enumerate(tokens)}
        tokenizer = tokenizers.BertWordPieceTokenizer(vocabulary)
    else:
        roles = {"pad_token": "<|pad|>", "bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
        tokens = [*roles.values(), *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
        merges = [*pairs[: VOCAB_SIZE - len(tokens) - 3], ("y", "e"), ("n", "o"), ("ye", "s")]
        tokens += map("".join, merges)
        vocabulary = {token: index for index, token in enumerate(tokens)}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
        steps = tokenizers.pre_tokenizers  # These two are SmolLM2's.
        tokenizer.pre_tokenizer = steps.Sequence(
            [steps.Digits(individual_digits=True), steps.ByteLevel(add_prefix_space=False)]
        )
        tokenizer.decoder = tokenizers.decoders.ByteLevel()
        tokenizer.add_special_tokens(list(roles.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    _write_json(folder / "tokenizer_config.json", roles)


def _write_modules(folder: Path, pooling: str, dense: list[torch.Tensor]) -> None:
    """The files that make a checkpoint a sentence-transformers model."""
    kinds = ["Transformer", "Pooling", *["Dense"] * len(dense), "Normalize"]
    modules = [
        {"path": f"{i}_{kind}" if i else "", "type": f"sentence_transformers.models.{kind}"}
        for i, kind in enumerate(kinds)
    ]
    _write_json(folder / "modules.json", modules)
    flags = {"mean": "mean_tokens", "cls": "cls_token", "lasttoken": "lasttoken"}
    modes = {f"pooling_mode_{flag}": mode == pooling for mode, flag in flags.items()}
    _write_json(folder / "1_Pooling/config.json", modes)
    for index, matrix in enumerate(dense, start=2):
        config = {
            "in_features": matrix.shape[1],
            "out_features": matrix.shape[0],
            "bias": False,
            "activation_function": "torch.nn.modules.linear.Identity",
        }
        _write_json(folder / f"{index}_Dense/config.json", config)
        save_file({"linear.weight": matrix}, folder / f"{index}_Dense/model.safetensors")


def _convert(folder: Path, path: Path, tiny: TinyModel, config: dict) -> None:
    import convert_hf_to_gguf as script
    from conversion.base import ModelBase, TextModel
    from conversion.bert import BertModel
    from conversion.llama import LlamaModel

    arguments = ["", str(folder), "--outtype", "f32", "--outfile", str(path)]
    if tiny.model_class.startswith(("Qwen3_5", "Qwen3Next")) and not tiny.mtp:
        arguments.append("--no-mtp")
    if tiny.dense_sizes:
        arguments.append("--sentence-transformers-dense-modules")
    # The script expects each family's own vocabulary, and knows pre-tokenizers by a hash.
    is_wordpiece = tiny.model_class.startswith(_ENCODERS)
    set_vocab = BertModel.set_vocab if is_wordpiece else TextModel._set_vocab_gpt2
    converter = script.get_model_class(tiny.model_class)
    patches = [
        (sys, "argv", arguments),
        (converter, "no_mtp", False),  # The script keeps this flag in the class.
        (converter, "set_vocab", set_vocab),
        (LlamaModel, "set_vocab", set_vocab),
        (TextModel, "get_vocab_base_pre", lambda *_: "smollm"),
        (transformers.AutoTokenizer, "from_pretrained", _read_tokenizer),
    ]
    if config["model_type"] == "nemotron_h":
        # With transformers' defaults filled in, the script takes a dense model to have experts.
        patches.append((ModelBase, "load_hparams", staticmethod(lambda *_, **__: dict(config))))
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        script.main()


def _read_tokenizer(folder: Path, **_):
    return transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))


def _write_json(path: Path, value) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def main(llama_cpp: str, output: str, *names: str) -> None:
    sys.path[:0] = [llama_cpp, f"{llama_cpp}/gguf-py"]
    logging.disable(logging.WARNING)
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    for name in names or map(str.strip, sys.stdin):
        try:
            with contextlib.redirect_stdout(sys.stderr):
                make(name, Path(output))
            print(f"{name}: made", flush=True)
        except Exception:
            print(f"{name}: {traceback.format_exc(limit=-3)!r}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
