"""Reads the config.json of a Hugging Face checkpoint, and the other JSON files beside it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from llmdeploy.checkpoint.folders import Folder
from llmdeploy.errors import InputError

CONFIG_FILE = "config.json"
_COUNT = TypeAdapter[int](Annotated[int, Field(ge=0, lt=2**31)])
_SIZE = TypeAdapter[int](Annotated[int, Field(gt=0, lt=2**31)])
_NUMBER = TypeAdapter[float](Annotated[float, Field(ge=0, allow_inf_nan=False)])
_POSITIVE_NUMBER = TypeAdapter[float](Annotated[float, Field(gt=0, allow_inf_nan=False)])
_NUM_LAYERS = TypeAdapter[int](Annotated[int, Field(gt=0, le=1024)])


@dataclass(frozen=True)
class HfConfig:
    """Typed access to a JSON object. A key that is null counts as left out.

    A key without a default must be present. A size or a number may be 0 only if its default is.
    """

    values: Mapping[str, Any]
    name: str  # Messages call it this.

    def refusal(self, reason: str) -> InputError:
        return InputError(f"{self.name}: {reason}")

    def unsupported(self, key: str) -> InputError:
        return self.refusal(
            f"{key} {self.get(key)!r:.60} is not supported from safetensors; "
            "use a GGUF file of this model"
        )

    def get(self, key: str, default: object = None) -> Any:
        """Returns an unchecked value."""
        value = self.values.get(key)
        return default if value is None else value

    def with_defaults(self, defaults: Mapping[str, Any]) -> HfConfig:
        stated = {key: value for key, value in self.values.items() if value is not None}
        return replace(self, values={**defaults, **stated})

    def spelling(self, *keys: str) -> str:
        """Returns the first of a setting's names that is present, or else the first of all."""
        return next((key for key in keys if self.get(key) is not None), keys[0])

    def require(self, key: str, *supported: object) -> None:
        """Refuses any other value. The key may be left out."""
        if self.get(key) not in (None, *supported):
            raise self.unsupported(key)

    def size(self, key: str, default: int | None = None) -> int:
        return self._checked(key, _COUNT if default == 0 else _SIZE, default)

    def number(self, key: str, default: float | None = None) -> float:
        return self._checked(key, _NUMBER if default == 0 else _POSITIVE_NUMBER, default)

    def flag(self, key: str, default: bool | None = None) -> bool:
        return self._checked(key, TypeAdapter(bool), default)

    def items[T](self, key: str, item_type: type[T], default: list[T] | None = None) -> list[T]:
        return self._checked(key, TypeAdapter(list[item_type]), default)  # type: ignore[valid-type]

    def section(self, key: str) -> HfConfig:
        """Returns the object under a key, which is empty if it is left out."""
        return HfConfig(self._checked(key, TypeAdapter(dict[str, Any]), {}), f"{self.name}: {key}")

    @property
    def num_layers(self) -> int:
        return self._checked("num_hidden_layers", _NUM_LAYERS, None)

    @property
    def head_dim(self) -> int:
        return self.size("head_dim", self.size("hidden_size") // self.size("num_attention_heads"))

    def layer_flags(self, key: str, kinds: Mapping[Any, bool], default: list[bool]) -> list[bool]:
        """Returns a flag for each layer, from a list such as `layer_types`."""
        if self.get(key) is None:
            return default
        stated = self._checked(key, TypeAdapter(list[str | int]), None)
        if len(stated) != self.num_layers or not set(stated) <= kinds.keys():
            raise self.unsupported(key)
        return [kinds[kind] for kind in stated]

    def _checked[T](self, key: str, adapter: TypeAdapter[T], default: T | None) -> T:
        value = self.get(key, default)
        if value is None:
            raise self.refusal(f"{key} is missing")
        try:
            return adapter.validate_python(value)
        except ValidationError as failure:
            raise self.refusal(f"{key}: {failure.errors()[0]['msg']}") from None


def read_hf_config(folder: Folder) -> HfConfig:
    """Reads config.json. A multimodal model's `text_config` is laid over the rest."""
    config = read_json_config(folder, CONFIG_FILE)
    text_config = config.section("text_config").with_defaults(config.values)
    # The LM head belongs to the whole model, and not to its text part.
    tying = {key: value for key, value in config.values.items() if key == "tie_word_embeddings"}
    return HfConfig({**text_config.values, **tying}, config.name)


def read_json_config(folder: Folder, name: str, *, optional: bool = False) -> HfConfig:
    is_absent = optional and name not in folder.list_files()
    return HfConfig({} if is_absent else read_json_object(folder, name), folder.display_name(name))


def read_json_object(folder: Folder, name: str) -> dict[str, Any]:
    with folder.open(name) as file:
        try:
            return TypeAdapter(dict[str, Any]).validate_python(json.load(file))
        except ValueError as error:
            raise InputError(f"{folder.display_name(name)} is not a JSON object: {error}") from None
