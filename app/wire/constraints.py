"""The fields that constrain an answer: OpenAI's `response_format`, and vLLM's two spellings."""

import codecs
from typing import Annotated, Any

from msgspec import Meta, Struct

from app.wire.decoding import decode_value
from llm.errors import RequestError
from llm.frontend.request import Constraint
from llm.frontend.value_count import ValueBudget

_Schema = dict[str, Any]
_Choices = Annotated[list[Annotated[str, Meta(min_length=1)]], Meta(min_length=1)]
ANY_OBJECT = {"type": "object"}


class _TextFormat(Struct, tag="text"):
    pass


class _ObjectFormat(Struct, tag="json_object"):
    schema: _Schema | None = None  # llama.cpp's spelling.
    json_schema: None = None


class _NamedSchema(Struct):
    schema: _Schema
    strict: Any = None  # Anything but `true` means no.


class _SchemaFormat(Struct, tag="json_schema"):
    json_schema: _NamedSchema


class _StructuredOutputs(Struct, forbid_unknown_fields=True):
    json: _Schema | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: _Choices | None = None
    grammar: str | None = None
    whitespace_pattern: None = None
    structural_tag: None = None


class ConstraintFields(Struct, kw_only=True):
    response_format: _TextFormat | _ObjectFormat | _SchemaFormat | None = None
    structured_outputs: _StructuredOutputs | None = None
    guided_json: _Schema | str | None = None
    guided_regex: str | None = None
    guided_choice: _Choices | None = None
    guided_grammar: str | None = None

    def constraint(self) -> Constraint | None:
        outputs = self.structured_outputs or _StructuredOutputs()
        any_object = ANY_OBJECT if outputs.json_object else None
        candidates = [
            self._of_format(),
            Constraint("json", any_object, "structured_outputs.json_object"),
            _of_schema(outputs.json, "structured_outputs.json"),
            Constraint("regex", outputs.regex, "structured_outputs.regex"),
            Constraint("choice", outputs.choice, "structured_outputs.choice"),
            Constraint("grammar", outputs.grammar, "structured_outputs.grammar"),
            _of_schema(self.guided_json, "guided_json"),
            Constraint("regex", self.guided_regex, "guided_regex"),
            Constraint("choice", self.guided_choice, "guided_choice"),
            Constraint("grammar", self.guided_grammar, "guided_grammar"),
            *self._own_constraints(),
        ]
        given = [candidate for candidate in candidates if candidate.value is not None]
        if len(given) > 1:
            first, second = (constraint.param for constraint in given[:2])
            raise RequestError(f"{first} and {second} both constrain the answer; give one.", second)
        return given[0] if given else None

    def _own_constraints(self) -> list[Constraint]:
        """Those that one format has a field of its own for."""
        return []

    def _of_format(self) -> Constraint:
        param = "response_format"
        match self.response_format:
            case _ObjectFormat(schema):
                return Constraint("json", schema or ANY_OBJECT, param)
            case _SchemaFormat(named):
                return Constraint("json", named.schema, param, is_strict=named.strict is True)
        return Constraint("json", None, param)


def _of_schema(schema: _Schema | str | None, param: str) -> Constraint:
    if isinstance(schema, str):
        data = schema.encode().removeprefix(codecs.BOM_UTF8)
        ValueBudget().spend(data, param)
        try:
            schema = decode_value(data, _Schema)
        except RequestError as error:
            raise RequestError(f"{param} is not the text of a JSON schema.", param) from error
    return Constraint("json", schema, param)
