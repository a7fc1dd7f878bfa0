"""The many request fields that ask for structured output: a JSON schema, a grammar or a regex."""

import json
from typing import Annotated, Any

from pydantic import AliasChoices, BeforeValidator, Field

from llmdeploy.errors import InputError
from llmdeploy.llm.request_model import FailFastList, RequestModel
from llmdeploy.serve.json_body import parse_json
from llmdeploy.text.json_values import Json
from llmdeploy.text.reply_grammar import StructuredOutput

_ANY_OBJECT = {"type": "object"}


def _parse_if_text(schema: Any) -> Any:
    return parse_json(schema) if isinstance(schema, str) else schema


_Schema = Annotated[Json, BeforeValidator(_parse_if_text)]
_Choices = Annotated[FailFastList[str], Field(min_length=1)]


class _NamedSchema(RequestModel):
    # A schema is always enforced, and the model is shown neither the schema nor its labels.
    ignored_keys = {"name", "description", "strict"}

    schema_: Json | None = Field(None, alias="schema")


class ResponseFormat(_NamedSchema):
    """Chat completions put the schema under `json_schema`, and the other APIs beside `type`."""

    type: str = "text"
    json_schema: _NamedSchema = _NamedSchema()

    def to_structured_output(self) -> StructuredOutput:
        if self.type not in ("text", "json_object", "json_schema"):
            raise InputError(f"a response_format of type {self.type!r:.40} is not supported")
        schemas = [
            schema for schema in (self.json_schema.schema_, self.schema_) if schema is not None
        ]
        if self.type == "json_schema" and not schemas:
            raise InputError("a json_schema format needs its `schema`")
        if schemas and (self.type == "text" or schemas[0] != schemas[-1]):
            raise InputError("a response_format takes one `schema`, with the type json_schema")
        if self.type == "text":
            return StructuredOutput()
        return StructuredOutput(json_schema=schemas[0] if schemas else _ANY_OBJECT)


class _StructuredOutputs(RequestModel):
    """vLLM's `structured_outputs`."""

    ignored_keys = {"disable_fallback"}
    neutral_values = {"disable_any_whitespace": (False,), "disable_additional_properties": (False,)}

    json_: _Schema | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: _Choices | None = None
    grammar: str | None = None


class StructuredOutputFields(RequestModel):
    """The fields of OpenAI, llama-server and vLLM. Every protocol accepts all of them."""

    json_schema: _Schema | None = Field(
        None, validation_alias=AliasChoices("json_schema", "guided_json")
    )
    grammar: str | None = Field(None, validation_alias=AliasChoices("grammar", "guided_grammar"))
    regex: str | None = Field(None, validation_alias=AliasChoices("regex", "guided_regex"))
    guided_choice: _Choices | None = None
    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: _StructuredOutputs = _StructuredOutputs()

    def structured_outputs_by_field(self) -> dict[str, StructuredOutput]:
        """What each field asks for, if anything. A protocol adds its own fields."""
        vllm = self.structured_outputs
        return {
            "json_schema": StructuredOutput(json_schema=self.json_schema),
            "grammar": StructuredOutput(grammar=self.grammar),
            "regex": StructuredOutput(regex=self.regex),
            "guided_choice": _choice_grammar(self.guided_choice),
            "response_format": self.response_format.to_structured_output(),
            "structured_outputs.json": StructuredOutput(json_schema=vllm.json_),
            "structured_outputs.json_object": StructuredOutput(
                json_schema=_ANY_OBJECT if vllm.json_object else None
            ),
            "structured_outputs.regex": StructuredOutput(regex=vllm.regex),
            "structured_outputs.choice": _choice_grammar(vllm.choice),
            "structured_outputs.grammar": StructuredOutput(grammar=vllm.grammar),
        }

    def resolve_structured_output(self) -> StructuredOutput:
        """Returns what the fields agree on, and refuses a request in which they differ."""
        requested = {
            field: output for field, output in self.structured_outputs_by_field().items() if output
        }
        if any(output.json_schema not in (None, _ANY_OBJECT) for output in requested.values()):
            # Beside a schema, asking for any JSON object adds nothing.
            requested = {
                field: output
                for field, output in requested.items()
                if output.json_schema != _ANY_OBJECT
            }
        first = next(iter(requested.values()), StructuredOutput())
        if any(output != first for output in requested.values()):
            raise InputError(f"give only one of {' and '.join(requested)}")
        return first


def _choice_grammar(choices: list[str] | None) -> StructuredOutput:
    if choices is None:
        return StructuredOutput()
    alternatives = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices)
    return StructuredOutput(grammar=f"start: CHOICE\nCHOICE: {alternatives}")
