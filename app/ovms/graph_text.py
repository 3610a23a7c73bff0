"""Parses a `graph.pbtxt` with protobuf, which is told only of the fields that matter here."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from google.protobuf import any_pb2, descriptor_pb2, message_factory, text_format
from google.protobuf.descriptor_pool import DescriptorPool

from app.config.files import ConfigText
from llm.errors import LoadError

LLM_CALCULATOR = "HttpLLMCalculator"
OPTIONS = "LLMCalculatorOptions"

_Field = descriptor_pb2.FieldDescriptorProto
_TEXT, _NUMBER = {"type": _Field.TYPE_STRING}, {"type": _Field.TYPE_UINT64}
OPTION_FIELDS = {
    **dict.fromkeys(["models_path", "device"], _TEXT),
    **dict.fromkeys(
        ["max_num_batched_tokens", "max_num_seqs", "cache_size", "max_tokens_limit"], _NUMBER
    ),
}


def _list_of(type_name: str) -> dict[str, Any]:
    return {"type": _Field.TYPE_MESSAGE, "type_name": type_name, "label": _Field.LABEL_REPEATED}


_MESSAGES: dict[str, dict[str, Any]] = {
    OPTIONS: OPTION_FIELDS,
    "Node": {"node_options": _list_of(".google.protobuf.Any")},
    "Graph": {"node": _list_of("Node")},
    # Read first, since another calculator's options have a type that is unknown here.
    "BareNode": {"calculator": _TEXT},
    "BareGraph": {"node": _list_of("BareNode")},
}


def calculators(file: ConfigText) -> list[str]:
    return [node.calculator for node in _parse(file, "BareGraph").node]


def option_values(file: ConfigText) -> list[dict[str, Any]]:
    """For each block of LLM options, those of `OPTION_FIELDS` that it sets."""
    blocks = [block for node in _parse(file, "Graph").node for block in node.node_options]
    messages = (_class_of(OPTIONS).FromString(block.value) for block in blocks)
    return [{field.name: value for field, value in each.ListFields()} for each in messages]


def option_lines(file: ConfigText) -> Iterator[tuple[str, int]]:
    """Every LLM option's name and line, for a file that has parsed."""
    tokens: Any = text_format.Tokenizer(file.text.split("\n"))
    depth, previous = None, ("", 0)
    while not tokens.AtEnd():
        token = tokens.token
        if depth is None and token == ":" and previous[0] in OPTION_FIELDS:
            raise LoadError(f"{file.at_line(previous[1])}: {previous[0]} belongs inside {OPTIONS}")
        if token.endswith(OPTIONS):
            depth = 0
        elif depth is not None:
            if depth == 1 and token in (":", "{", "<") and previous[0].isidentifier():
                yield previous
            depth += (token in ("{", "<")) - (token in ("}", ">"))
            if depth == 0 and token in ("}", ">"):
                depth = None
        previous = token, tokens.ParseError("").GetLine()
        tokens.NextToken()


def _parse(file: ConfigText, message: str) -> Any:
    try:
        return text_format.Parse(
            file.text, _class_of(message)(), allow_unknown_field=True, descriptor_pool=_pool()
        )
    except text_format.ParseError as error:
        line, reason = error.GetLine(), str(error).split(" : ", 1)[-1][-300:]
        _, is_value, value = reason.partition("Invalid field value: ")
        # protobuf gives no line for a bad value, or for an unknown type.
        pattern = rf":\s*{re.escape(value)}" if is_value else r"\[\s*type\."
        hint = " (text goes between two plain quotes: \" or ')" if is_value else ""
        where = file.at_line(line) if line else file.at(pattern)
        raise LoadError(f"{where}: not a valid graph: {reason}{hint}") from error
    except RecursionError:
        raise LoadError(f"{file.path}: not a valid graph: it is nested too deeply") from None


def _class_of(message: str) -> Any:
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(f"mediapipe.{message}"))


@cache
def _pool() -> Any:
    pool: Any = DescriptorPool()
    pool.AddSerializedFile(any_pb2.DESCRIPTOR.serialized_pb)
    schema = descriptor_pb2.FileDescriptorProto(
        name="graph.proto", package="mediapipe", dependency=[any_pb2.DESCRIPTOR.name]
    )
    for name, fields in _MESSAGES.items():
        message = schema.message_type.add(name=name)
        for number, (field, kind) in enumerate(fields.items(), 1):
            message.field.add(name=field, number=number, **{"label": _Field.LABEL_OPTIONAL} | kind)
    pool.Add(schema)
    return pool
