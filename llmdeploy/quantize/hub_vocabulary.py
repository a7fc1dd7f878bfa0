"""Writes a checkpoint's tokenizer.json and chat template as GGUF's tokenizer settings."""

from __future__ import annotations

import re
from typing import Any

from gguf import GGUFWriter, SpecialVocab, TokenType

from llmdeploy.checkpoint.folders import Folder
from llmdeploy.checkpoint.safetensors_header import read_json
from llmdeploy.errors import InputError
from llmdeploy.text.pre_tokenizers import GPT2, PRE_TOKENIZERS

# SentencePiece's two steps for spaces, and Qwen's NFC, which GGUF files leave out too.
_KNOWN_NORMALIZERS = ("Prepend", "Replace", "NFC", "Sequence")


def add_vocabulary(writer: GGUFWriter, folder: Folder, size: int) -> None:
    """The tokenizer's other files must have been fetched."""
    spec, name = read_json(folder, "tokenizer.json"), folder.describe("tokenizer.json")
    model = spec.get("model") or {}
    if model.get("type") != "BPE":
        raise InputError(f"{name}: only BPE tokenizers are supported")
    for step in _steps(spec.get("normalizer")):
        if step["type"] not in _KNOWN_NORMALIZERS:
            raise InputError(f"{name}: its normalizer {step['type']} is not supported")
    tokens, types = [f"[PAD{i}]" for i in range(size)], [TokenType.UNUSED] * size
    by_bytes = model.get("byte_fallback", False)
    entries = [
        (i, text, TokenType.BYTE if by_bytes and re.fullmatch("<0x..>", text) else TokenType.NORMAL)
        for text, i in model["vocab"].items()
    ] + [
        (t["id"], t["content"], TokenType.CONTROL if t["special"] else TokenType.USER_DEFINED)
        for t in spec.get("added_tokens", [])
    ]
    for i, text, kind in entries:
        if i >= size:
            raise InputError(f"{name} has the token {i}, but the model has only {size}")
        tokens[i], types[i] = text, kind
    writer.add_token_list(tokens)
    writer.add_token_types([int(kind) for kind in types])
    if by_bytes:
        writer.add_tokenizer_model("llama")
        writer.add_token_scores(_scores(tokens, model["merges"]))
        writer.add_add_space_prefix(_prepends_space(spec))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_pre_tokenizer(spec, name))
    special = SpecialVocab(folder.fetch("tokenizer.json").parent, not by_bytes, n_vocab=size)
    special.add_to_gguf(writer, quiet=True)


def _scores(tokens: list[str], merges: list[Any]) -> list[float]:
    """SentencePiece merges the best-scored piece first, so a piece's score is minus its rank."""
    joined = ["".join(m.split(" ") if isinstance(m, str) else m) for m in merges]
    ranks = {piece: rank for rank, piece in enumerate(dict.fromkeys(joined))}
    return [-float(ranks.get(token, len(ranks))) for token in tokens]


def _steps(component: dict[str, Any] | None) -> list[dict[str, Any]]:
    if not component:
        return []
    return component.get("pretokenizers") or component.get("normalizers") or [component]


def _prepends_space(spec: dict[str, Any]) -> bool:
    steps = _steps(spec.get("normalizer")) + _steps(spec.get("pre_tokenizer"))
    schemes = [step.get("prepend_scheme") for step in steps if step["type"] == "Metaspace"]
    return any(step["type"] == "Prepend" for step in steps) or any(s != "never" for s in schemes)


def _pre_tokenizer(spec: dict[str, Any], name: str) -> str:
    patterns = []
    for step in _steps(spec.get("pre_tokenizer")):
        if step["type"] == "Digits" and step["individual_digits"]:
            patterns.append(r"\p{N}")
        elif step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
            patterns += [GPT2] * step.get("use_regex", True)
        else:
            patterns.append(step.get("pattern", {}).get("Regex", step["type"]))
    for label, known in PRE_TOKENIZERS.items():
        if list(known.patterns) == patterns:
            return label
    raise InputError(f"{name}: its pre-tokenizer is not supported: {patterns!r:.300}")
