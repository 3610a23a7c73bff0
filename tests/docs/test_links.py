"""Every link to the manual, and every link and path in it, leads somewhere."""

import re
from functools import cache
from urllib.parse import unquote, urlsplit

import pytest

from tests.support.manual import PAGES, ROOT, Page, write_page

SOURCE_FOLDERS = ("app", "benchmarks", "configs", "llm", "pool")
SOURCE_FILES = ("Dockerfile", "Makefile", "pyproject.toml", "setup.py")
PAGE_NAME = re.compile(rb"(?<![\w/])docs/[\w-]+\.md(?:#[\w-]+)?")
SOURCE_PATH = re.compile(rf"({'|'.join(SOURCE_FOLDERS)}|tests)/[\w./-]*")

read_page = cache(Page)


def leads_somewhere(link, origin):
    """Links to other sites are not followed."""
    parts = urlsplit(link)
    if parts.scheme:
        return True
    target = origin.parent / unquote(parts.path) if parts.path else origin
    if not target.exists():
        return False
    return not parts.fragment or unquote(parts.fragment) in read_page(target.resolve()).anchors


def broken_links(page):
    return [link for link in page.links if not leads_somewhere(link, page.path)]


def missing_paths(page):
    paths = filter(SOURCE_PATH.fullmatch, page.code_spans)
    return [path for path in paths if not (ROOT / path).exists()]


def missing_pages(source):
    names = [name.decode() for name in PAGE_NAME.findall(source)]
    return [name for name in names if not leads_somewhere(name, ROOT / "README.md")]


@pytest.mark.parametrize("page", PAGES, ids=repr)
def test_every_link_and_path_on_a_page_leads_somewhere(page):
    assert broken_links(page) + missing_paths(page) == []


def test_every_page_that_the_source_names_exists():
    paths = [path for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*")]
    paths = [path for path in paths if path.is_file() and path.suffix not in (".pyc", ".so")]
    paths += [ROOT / name for name in SOURCE_FILES]
    missing = {path: names for path in paths if (names := missing_pages(path.read_bytes()))}
    assert missing == {}


def test_the_readmes_list_of_pages_has_every_page():
    _, listing = (ROOT / "README.md").read_text().split("\n## Manual\n")
    listed = set(re.findall(r"\]\(docs/([\w-]+\.md)\)", listing))
    assert listed == {path.name for path in ROOT.glob("docs/*.md")}


def test_broken_links_are_found(tmp_path):
    other = "# One rank's `--part`\n## Twice\n## Twice\n```sh\n# A comment\n```\n"
    write_page(tmp_path, other, "other.md")
    good = ["#here", "other.md", "other.md#one-ranks---part", "other.md#twice-1"]
    bad = ["#twice", "gone.md", "other.md#here", "other.md#a-comment", "other.md#twice-2"]
    rows = "".join(f"| [text]({link}) |\n" for link in good + bad)
    page = write_page(tmp_path, f"# Here\n\n| Link |\n|---|\n{rows}\n![picture](gone.png)")
    assert broken_links(page) == [*bad, "gone.png"]


def test_a_path_that_has_moved_is_found(tmp_path):
    page = write_page(tmp_path, "`llm/step.py`, `llm/gone.py`, `pool/cluster/` and `app/gone/`")
    assert missing_paths(page) == ["llm/gone.py", "app/gone/"]


def test_a_message_that_names_a_missing_page_is_found():
    source = b"# See docs/glossary.md#slot, docs/glossary.md#gone and docs/gone.md."
    assert missing_pages(source) == ["docs/glossary.md#gone", "docs/gone.md"]
