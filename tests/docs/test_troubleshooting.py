"""Each message that the troubleshooting page quotes still stands in the source.

hotslot's own messages are the first column of the tables that are headed "Message".
"""

import ast
import re
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parents[2]
VARIABLE = "..."


def quoted_messages(page):
    tables = re.findall(r"(?m)^\| Message \|.*\n\|[-|]+\n((?:\|.*\n)+)", page)
    return [row.split("|")[1].strip(" `") for table in tables for row in table.splitlines()]


def strings_in(node):
    """Yields the string literals, with `...` for an f-string's fields. Docstrings are left out."""
    match node:
        case ast.Expr(value=ast.Constant()):
            return
        case ast.Constant(value=str(text)):
            yield re.sub("%[sdg]", VARIABLE, text)
        case ast.JoinedStr(values=parts):
            yield "".join(x.value if isinstance(x, ast.Constant) else VARIABLE for x in parts)
    for child in ast.iter_child_nodes(node):
        yield from strings_in(child)


@cache
def strings_by_file():
    files = [path for name in ("app", "pool", "llm") for path in (ROOT / name).rglob("*.py")]
    files += [ROOT / "setup.py", ROOT / "install_torch.py"]
    return ["\n".join(strings_in(ast.parse(path.read_text()))) for path in files]


def stands_in_source(message):
    """A message may be put together from several literals, but all of them are in one file."""
    parts = [part.strip(" .,;") for part in message.split(VARIABLE)]
    return any(all(part in strings for part in parts) for strings in strings_by_file())


def test_each_quoted_message_stands_in_the_source():
    messages = quoted_messages((ROOT / "docs/troubleshooting.md").read_text())
    assert len(messages) > 50
    assert [message for message in messages if not stands_in_source(message)] == []


def test_a_reworded_message_is_noticed():
    assert stands_in_source("The model ... is not served here.")
    assert not stands_in_source("The model ... is not offered here.")
