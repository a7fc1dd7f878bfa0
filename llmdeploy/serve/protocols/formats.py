"""The many fields through which a request can constrain its answer."""

from __future__ import annotations

import json
from typing import Annotated

from pydantic import AliasChoices, BeforeValidator, Field

from llmdeploy.errors import InputError
from llmdeploy.serve.bodies import Body, Many, names, parse_json
from llmdeploy.text.dialects import Json
from llmdeploy.text.reply_grammar import Format

_ANY_OBJECT = {"type": "object"}
# A schema is always enforced, and neither it nor its labels are shown to the model.
_LABELS = names("name description strict")
Schema = Annotated[Json, BeforeValidator(lambda v: parse_json(v) if isinstance(v, str) else v)]
Choices = Annotated[Many[str], Field(min_length=1)]


class _NamedSchema(Body):
    ignored = _LABELS

    schema_: Json | None = Field(None, alias="schema")


class ResponseFormat(_NamedSchema):
    type: str = "text"
    json_schema: _NamedSchema = _NamedSchema()

    @property
    def wanted(self) -> Format:
        if self.type not in ("text", "json_object", "json_schema"):
            raise InputError(f"a response_format of type {self.type!r:.40} is not supported")
        schemas = [own for own in (self.json_schema.schema_, self.schema_) if own is not None]
        if self.type == "json_schema" and not schemas:
            raise InputError("a json_schema format needs its `schema`")
        if schemas and (self.type == "text" or schemas[0] != schemas[-1]):
            raise InputError("a response_format takes one `schema`, with the type json_schema")
        if self.type == "text":
            return Format()
        return Format(json_schema=schemas[0] if schemas else _ANY_OBJECT)


class _StructuredOutputs(Body):
    """vLLM's."""

    ignored = names("disable_fallback")
    neutral = {"disable_any_whitespace": (False,), "disable_additional_properties": (False,)}

    json_: Schema | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None


class Formatted(Body):
    json_schema: Schema | None = Field(
        None, validation_alias=AliasChoices("json_schema", "guided_json")
    )
    grammar: str | None = Field(None, validation_alias=AliasChoices("grammar", "guided_grammar"))
    regex: str | None = Field(None, validation_alias=AliasChoices("regex", "guided_regex"))
    guided_choice: Choices | None = None
    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: _StructuredOutputs = _StructuredOutputs()

    def formats(self) -> dict[str, Format]:
        """What each field asks for, if anything."""
        own = self.structured_outputs
        return {
            "json_schema": Format(json_schema=self.json_schema),
            "grammar": Format(grammar=self.grammar),
            "regex": Format(regex=self.regex),
            "guided_choice": _one_of(self.guided_choice),
            "response_format": self.response_format.wanted,
            "structured_outputs.json": Format(json_schema=own.json_),
            "structured_outputs.json_object": Format(_ANY_OBJECT if own.json_object else None),
            "structured_outputs.regex": Format(regex=own.regex),
            "structured_outputs.choice": _one_of(own.choice),
            "structured_outputs.grammar": Format(grammar=own.grammar),
        }

    def answer_format(self) -> Format:
        given = {name: wanted for name, wanted in self.formats().items() if wanted}
        if any(wanted.json_schema not in (None, _ANY_OBJECT) for wanted in given.values()):
            # Asking for JSON as well as for a schema asks for nothing more.
            given = {name: f for name, f in given.items() if f.json_schema != _ANY_OBJECT}
        first = next(iter(given.values()), Format())
        if any(wanted != first for wanted in given.values()):
            raise InputError(f"give only one of {' and '.join(given)}")
        return first


def _one_of(choices: list[str] | None) -> Format:
    if choices is None:
        return Format()
    texts = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices)
    return Format(grammar=f"start: CHOICE\nCHOICE: {texts}")
