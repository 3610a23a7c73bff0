"""Definitions of the tools that Anthropic's API names only by type, and that the client runs.

Its own models know them from training. Others must be told what the client expects.
"""

from typing import Any, NamedTuple

_TEXT = {"type": "string"}


class Definition(NamedTuple):
    description: str
    schema: dict[str, Any]


def _argument(description: str, schema: dict[str, Any] = _TEXT) -> dict[str, Any]:
    return schema | {"description": description}


_BASH = Definition(
    "Runs a command in a bash shell and returns what it prints. The shell lives on between "
    "calls, with its working directory and variables. Commands cannot read from a terminal.",
    {
        "type": "object",
        "properties": {
            "command": _argument("The command line. Needed unless restart is true."),
            "restart": _argument("True starts a new shell instead.", {"type": "boolean"}),
        },
    },
)

_FILE_COMMANDS = {
    "view": "shows the file at path with line numbers, or lists the directory",
    "create": "writes file_text to path",
    "str_replace": "replaces old_str in the file at path with new_str",
}
_FILE_ARGUMENTS = {
    "path": _argument("The absolute path of a file or directory."),
    "view_range": _argument(
        "For view: the first and last line, counted from 1. A last line of -1 is the file's end.",
        {"type": "array", "items": {"type": "integer"}, "minItems": 2, "maxItems": 2},
    ),
    "file_text": _argument("For create: the whole content."),
    "old_str": _argument("For str_replace: text that occurs exactly once, whitespace included."),
    "new_str": _argument("The text to put in."),
    "insert_line": _argument("For insert: a line's number, or 0 for the top.", {"type": "integer"}),
}
_INSERT_TEXT = {"insert_text": _argument("For insert: the lines to add.")}


def _file_tool(
    purpose: str, commands: dict[str, str], arguments: dict[str, Any], required: list[str]
) -> Definition:
    commands = _FILE_COMMANDS | commands
    usage = "".join(f"\n- {command}: {effect}." for command, effect in commands.items())
    properties = {"command": _TEXT | {"enum": list(commands)}} | _FILE_ARGUMENTS | arguments
    schema = {"type": "object", "properties": properties, "required": required}
    return Definition(f"{purpose} Its commands:{usage}", schema)


def _editor(version: str) -> Definition:
    """Later versions dropped undo_edit, and then gave insert an argument of its own."""
    inserted = "insert_text" if version >= "20250728" else "new_str"
    commands = {"insert": f"adds {inserted} after line insert_line of the file at path"}
    if version < "20250429":
        commands["undo_edit"] = "takes back the last change to the file at path"
    arguments = _INSERT_TEXT if inserted in _INSERT_TEXT else {}
    return _file_tool("Reads, creates and edits files.", commands, arguments, ["command", "path"])


_MEMORY = _file_tool(
    "Keeps notes that outlast this conversation, as files under /memories. View /memories "
    "before you start a task, and write down what you will need later.",
    {
        "insert": "adds insert_text after line insert_line of the file at path",
        "delete": "removes the file or directory at path",
        "rename": "moves old_path to new_path",
    },
    _INSERT_TEXT
    | {
        "path": _argument("A path that starts with /memories. Needed except for rename."),
        "old_path": _argument("For rename: the present path."),
        "new_path": _argument("For rename: the path to move to."),
    },
    ["command"],
)


def builtin_definition(tool_type: str) -> Definition | None:
    """Takes a type such as `bash_20250124`. A version yet to come gets the newest definition."""
    family, _, version = tool_type.rpartition("_")
    if not version.isdigit():
        return None
    if family == "text_editor":
        return _editor(version)
    return {"bash": _BASH, "memory": _MEMORY}.get(family)
