"""What makes a checkpoint an embedding model or a reranker: mostly sentence-transformers' files."""

from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from gguf import PoolingType
from pydantic import BaseModel, TypeAdapter, ValidationError

from llmdeploy.checkpoint.conversion.declaration import Settings, Tensors
from llmdeploy.checkpoint.folders import Folder
from llmdeploy.checkpoint.header import MAX_TEXT_LENGTH
from llmdeploy.checkpoint.hf_config import HfConfig, read_json_config
from llmdeploy.checkpoint.lazy_tensor import stored
from llmdeploy.checkpoint.safetensors_header import SINGLE_FILE, read_tensor_infos
from llmdeploy.checkpoint.tensor_names import EMBEDDING, LM_HEAD
from llmdeploy.errors import InputError

_MODULES_FILE = "modules.json"
_ENCODERS = ("bert", "nomic-bert", "gemma-embedding")
_POOLING_TYPES = {"mean": PoolingType.MEAN, "cls": PoolingType.CLS, "lasttoken": PoolingType.LAST}
_OLDER_POOLING_NAMES = {"mean_tokens": "mean", "cls_token": "cls"}
_DENSE_NAMES = ("dense_2", "dense_3")
# The prompt that Qwen3-Reranker was trained on, with its default instruction.
_QWEN3_RERANK_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that "
    "answer the query\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


class _Module(BaseModel):
    path: str
    type: str

    @property
    def kind(self) -> str:
        package, _, name = self.type.rpartition(".")
        return name if package.startswith("sentence_transformers") else self.type


@dataclass
class RetrievalHead:
    """What is added to a model's header. For a model that generates text, that is nothing."""

    folder: Folder
    settings: Settings = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)  # These are whole keys.
    files: list[str] = field(default_factory=list)  # These were read to find it.

    def read_config(self, name: str, *, optional: bool = False) -> HfConfig:
        if name in self.folder.list_files():
            self.files.append(name)
        return read_json_config(self.folder, name, optional=optional)


def read_retrieval_head(
    folder: Folder, config: HfConfig, architecture: str, settings: Settings, tensors: Tensors
) -> RetrievalHead:
    """Also adds the head's tensors to `tensors`."""
    head = RetrievalHead(folder)
    modules = _read_modules(head)
    kinds = [module.kind for module in modules]
    # Qwen3-Reranker's first releases differ from a language model only in their name.
    names = f"{PurePath(folder.location).name} {config.get('_name_or_path')}".lower()
    if architecture == "qwen3" and (kinds == ["LogitScore"] or "qwen3-reranker" in names):
        _add_yes_no_head(head, modules, tensors)
    elif not kinds and architecture not in _ENCODERS:
        return RetrievalHead(folder)
    elif not kinds:
        # Without modules, sentence-transformers takes a classifier's scores, or else the mean.
        pooling = PoolingType.RANK if "cls.output.weight" in tensors else PoolingType.MEAN
        head.settings["pooling_type"] = int(pooling)
    else:
        max_dense = len(_DENSE_NAMES) if architecture == "gemma-embedding" else 0
        if kinds != ["Pooling", *["Dense"] * max_dense][: len(kinds)]:
            problem = f"the modules {', '.join(kinds)} are not supported after {architecture}"
            raise InputError(f"{folder.display_name(_MODULES_FILE)}: {problem}")
        _add_pooling(head, modules[0])
        for name, module in zip(_DENSE_NAMES, modules[1:], strict=False):
            _add_dense(head, module, name, tensors)
    # It cannot replace context_length, from which llama.cpp takes the number of BERT's positions.
    max_length = _max_length(head, settings["context_length"])
    if max_length < settings["context_length"]:
        head.metadata[MAX_TEXT_LENGTH] = max_length
    return head


def _read_modules(head: RetrievalHead) -> list[_Module]:
    """Returns those after the transformer, but for a final Normalize: the server does that."""
    if _MODULES_FILE not in head.folder.list_files():
        return []
    head.files.append(_MODULES_FILE)
    display_name = head.folder.display_name(_MODULES_FILE)
    with head.folder.open(_MODULES_FILE) as file:
        try:
            modules = TypeAdapter(list[_Module]).validate_json(file.read())
        except ValidationError:
            raise InputError(f"{display_name} is not a list of modules") from None
    if not modules or modules[0].kind != "Transformer" or modules[0].path:
        raise InputError(f"{display_name}: the first module must be the folder's own Transformer")
    return modules[1:-1] if modules[-1].kind == "Normalize" else modules[1:]


def _add_pooling(head: RetrievalHead, module: _Module) -> None:
    prompts = head.read_config("config_sentence_transformers.json", optional=True)
    if prompts.section("prompts").get(str(prompts.get("default_prompt_name"))):
        raise prompts.unsupported("default_prompt_name")
    pooling = head.read_config(f"{module.path}/config.json")
    pooling.require("include_prompt", True)
    flags = [
        key.removeprefix("pooling_mode_")
        for key, value in pooling.values.items()
        if key.startswith("pooling_mode_") and value
    ]
    modes = pooling.get("pooling_mode", [_OLDER_POOLING_NAMES.get(flag, flag) for flag in flags])
    mode = " and ".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    if mode not in _POOLING_TYPES:
        raise pooling.refusal(f"pooling by {mode!r:.60} is not supported")
    head.settings["pooling_type"] = int(_POOLING_TYPES[mode])


def _add_dense(head: RetrievalHead, module: _Module, name: str, tensors: Tensors) -> None:
    dense = head.read_config(f"{module.path}/config.json")
    dense = dense.with_defaults({"activation_function": "Tanh"})
    dense.require("activation_function", "torch.nn.modules.linear.Identity")
    dense.require("use_residual", False)
    head.settings[f"{name}_feat_in"] = dense.size("in_features")
    head.settings[f"{name}_feat_out"] = dense.size("out_features")
    file_name = f"{module.path}/{SINGLE_FILE}"
    head.files.append(file_name)
    for hf_name, info in read_tensor_infos(head.folder, file_name).items():
        tensors[f"{name}.{hf_name.removeprefix('linear.')}"] = stored(info)


def _add_yes_no_head(head: RetrievalHead, modules: list[_Module], tensors: Tensors) -> None:
    """Of the model's logits, only those of the two answers are kept."""
    tokenizer = read_json_config(head.folder, "tokenizer.json")
    vocabulary = tokenizer.section("model").section("vocab")
    answers = [vocabulary.size("yes"), vocabulary.size("no")]
    for module in modules:
        scoring = head.read_config(f"{module.path}/config.json")
        for key, token in zip(("true_token_id", "false_token_id"), answers, strict=True):
            if scoring.get(key) != token:
                raise scoring.unsupported(key)
    lm_head = tensors.pop(LM_HEAD, tensors[EMBEDDING])
    if max(answers) >= lm_head.shape[0]:
        raise tokenizer.refusal("it has more tokens than the model")
    tensors["cls.output.weight"] = lm_head.take_rows(answers)
    head.settings["pooling_type"] = int(PoolingType.RANK)
    head.settings["classifier.output_labels"] = ["yes", "no"]
    head.metadata["tokenizer.chat_template.rerank"] = _QWEN3_RERANK_TEMPLATE
    head.metadata["tokenizer.chat_templates"] = [b"rerank"]


def _max_length(head: RetrievalHead, context_length: int) -> int:
    """The length at which sentence-transformers cuts a text."""
    transformer = head.read_config("sentence_bert_config.json", optional=True)
    tokenizer = read_json_config(head.folder, "tokenizer_config.json", optional=True)
    if not tokenizer.get("do_lower_case"):
        transformer.require("do_lower_case", False)
    stated = transformer.number("max_seq_length", tokenizer.number("model_max_length", 1e30))
    return int(min(stated, context_length))
