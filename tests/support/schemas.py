"""Schemas and tools that the tests ask for."""


def an_object(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties} | closed


def tool(name, parameters=None, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters} | fields}


def named(name):
    return {"type": "function", "function": {"name": name}}


def as_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


SHORT_TEXT = {"type": "string", "maxLength": 12}
CITY = an_object(city=SHORT_TEXT)
WEATHER = tool("get_weather", CITY, description="Gives the current weather in a city.")
CLOCK = tool("get_time", description="Gives the current time.")

TREE = {
    "$defs": {
        "Node": an_object(
            label={"type": ["string", "null"], "maxLength": 4},
            next={"anyOf": [{"$ref": "#/$defs/Node"}, {"type": "null"}]},
        )
    },
    **an_object(root={"$ref": "#/$defs/Node"}),
}
# SmolLM2 would nest nodes for ever.
TOWARDS_NULL = {"logit_bias": {10034: 5}}
# Has a `$defs` name in common with TREE.
FLAGS = {
    "$defs": {"Node": {"type": "boolean"}},
    **an_object(flags={"type": "array", "items": {"$ref": "#/$defs/Node"}, "maxItems": 3}),
}
BOUNDED = an_object(
    age={"type": "integer", "minimum": 17, "maximum": 120},
    code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    colour={"enum": ["red", "green", 3, None]},
    tags={"type": "array", "items": SHORT_TEXT, "minItems": 1, "maxItems": 2},
)
FOREIGN = an_object(größe={"enum": ["groß", "小さい", "😀"]})
