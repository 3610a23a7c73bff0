"""The manual's `hotslot` command lines and config files pass the real parser and validation."""

import re
import shlex
import tomllib
from itertools import groupby

import pytest

from app.cli.commands import build_parser
from app.config.files import ConfigFiles
from app.config.resolved import resolve_config
from app.config.sources import with_dashed_flags
from llm.errors import LoadError
from tests.support.manual import PAGES, ROOT, write_page
from tests.support.settings import resolved_config

HERE_DOCUMENT = re.compile(r"(?ms)<<-? ?['\"]?(\w+)['\"]?([^\n]*\n).*?^\1$")
SUBSTITUTION = re.compile(r"\$\([^()]*\)")
ASSIGNMENT = re.compile(r"[A-Z_]+=.*")
OPERATORS = set("();|&\n")


def shell_commands(script):
    """Yields the words of each simple command, up to any redirection."""
    script = HERE_DOCUMENT.sub(r"\2", script).replace("\\\n", "")
    # shlex drops a comment's newline with it. Any number will do for `$(nproc)`.
    script = SUBSTITUTION.sub("2", script).replace("\n", "\n\n")
    words = shlex.shlex(script, posix=True, punctuation_chars="();|&\n")
    words.whitespace, words.whitespace_split = " \t", True
    for is_operator, group in groupby(words, lambda word: bool(word) and set(word) <= OPERATORS):
        if not is_operator:
            command = list(group)
            ends = [i for i, word in enumerate(command) if re.match(r"\d?[<>]", word)]
            yield command[: min(ends, default=None)]


def hotslot_commands(script):
    """Yields the arguments and the variables of each `hotslot` command, and of each `make run`."""
    for words in shell_commands(script):
        variables = dict(word.split("=", 1) for word in words if ASSIGNMENT.fullmatch(word))
        while words and ASSIGNMENT.fullmatch(words[0]):
            words.pop(0)
        if words[:2] == ["make", "run"]:
            yield ["serve", *shlex.split(variables.get("ARGS", ""))], variables
        elif words and words[0].rpartition("/")[2] == "hotslot":
            yield words[1:], variables


def exit_code(arguments, variables):
    """Goes as far as the command does before it looks for a model."""
    try:
        flags = build_parser().parse_args(with_dashed_flags(arguments))
        if flags.command in ("serve", "check", "batch"):
            # A config file that the reader has to write is checked as a `toml` block.
            is_ours = flags.config and flags.config.startswith("configs/")
            flags.config = str(ROOT / flags.config) if is_ours else None
            variables.pop("HOTSLOT_CONFIG", None)
            resolve_config(flags, variables, ConfigFiles())
    except SystemExit as stop:
        return stop.code
    except LoadError as error:
        print(error)
        return 1
    return 0


def check_commands(example):
    expected = example.status if example.status in (1, 2) else 0
    for arguments, variables in hotslot_commands(example.text):
        assert exit_code(arguments, variables) == expected, f"{example.place}: {arguments}"


def check_config(example, folder):
    """Another program's file is marked as not run, and only has to be TOML."""
    tomllib.loads(example.text)
    if example.is_run:
        (folder / "example.toml").write_text(example.text)
        resolved_config("--config", folder / "example.toml")


def examples_in(language):
    examples = [each for page in PAGES for each in page.examples if each.language == language]
    return pytest.mark.parametrize("example", examples, ids=lambda example: example.place)


@examples_in("sh")
def test_hotslot_accepts_the_command_lines(example):
    check_commands(example)


@examples_in("toml")
def test_hotslot_reads_the_config_files(example, tmp_path):
    check_config(example, tmp_path)


def test_no_example_escapes_the_tests_by_its_language():
    known = {"sh", "python", "toml", "json", "text", "yaml", "vim"}
    assert [e.place for page in PAGES for e in page.examples if e.language not in known] == []


def test_commands_are_found_wherever_they_stand():
    script = """\
hotslot chat  # It's a comment.
cat > notes.txt <<'END'
hotslot isn't run here
END
echo 'two
hotslot lines' | A=1 .venv/bin/hotslot serve \\
  --threads $(nproc) 2> log.txt && make run ARGS="M --port 9"
docker run hotslot --config x
"""
    assert [(arguments, list(variables)) for arguments, variables in hotslot_commands(script)] == [
        (["chat"], []),
        (["serve", "--threads", "2"], ["A"]),
        (["serve", "M", "--port", "9"], ["ARGS"]),
    ]


@pytest.mark.parametrize(
    ("comment", "command"),
    [
        ("", "hotslot serve --no-such-flag"),
        ("", "hotslot chat --no-such-flag"),
        ("", "hotslot serve --max-num-seqs many"),
        ("", "hotslot serve --replicas 3 --max-replicas 2"),
        ("", "hotslot serve --config configs/gone.toml"),
        ("", "HOTSLOT_NO_SUCH_SETTING=1 hotslot serve"),
        ("<!-- not run: a reason -->", "make run ARGS=--no-such-flag"),
        ("<!-- status: 2 -->", "hotslot serve"),
    ],
)
def test_a_wrong_command_line_fails(comment, command, tmp_path):
    [example] = write_page(tmp_path, f"{comment}\n```sh\n{command}\n```").examples
    with pytest.raises(AssertionError, match=r"page\.md:2"):
        check_commands(example)


def test_a_wrong_config_file_fails(tmp_path):
    [example] = write_page(tmp_path, "```toml\nmax_num_seq = 1\n```").examples
    with pytest.raises(LoadError, match="is not a setting"):
        check_config(example, tmp_path)
