"""Reads the README and the manual: their links, their anchors and their fenced examples."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
_MARKDOWN = MarkdownIt("commonmark").enable("table")
_NOT_RUN = re.compile(r"<!-- not run: \S.* -->")
_STATUS = re.compile(r"<!-- status: (\d+) -->")


@dataclass(frozen=True, kw_only=True)
class Example:
    """A fenced block. The comments on the lines above it say how it is tested."""

    place: str
    language: str
    text: str
    is_run: bool  # False under `<!-- not run: the reason -->`.
    status: int | None  # From `<!-- status: 400 -->`: an HTTP status, or hotslot's exit code.
    shown_reply: str | None  # The `json` block that comes next in the same section.


class Page:
    def __init__(self, path):
        self.path = path
        self._tokens = _MARKDOWN.parse(path.read_text())

    def __repr__(self):
        return self.path.name

    def _inline(self, kind):
        return [
            each for token in self._tokens for each in token.children or () if each.type == kind
        ]

    @property
    def links(self):
        links = [each.attrs["href"] for each in self._inline("link_open")]
        return links + [each.attrs["src"] for each in self._inline("image")]

    @property
    def code_spans(self):
        return [each.content for each in self._inline("code_inline")]

    @cached_property
    def anchors(self):
        """As GitHub makes them from the headings. A repeated one gets a number."""
        anchors, seen = set(), Counter()
        for token, title in zip(self._tokens, self._tokens[1:], strict=False):
            if token.type == "heading_open":
                words = "".join(each.content for each in title.children)
                anchor = re.sub(r"[^\w\- ]", "", words.lower()).replace(" ", "-")
                anchors.add(f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor)
                seen[anchor] += 1
        return anchors

    @cached_property
    def examples(self):
        return [self._example(i) for i, token in enumerate(self._tokens) if token.type == "fence"]

    def _example(self, index):
        fence, comments = self._tokens[index], ""
        for token in reversed(self._tokens[:index]):
            if token.type != "html_block":
                break
            comments += token.content
        later = (t for t in self._tokens[index + 1 :] if t.type in ("fence", "heading_open"))
        following = next(later, None)
        status = _STATUS.search(comments)
        return Example(
            place=f"{self.path.name}:{fence.map[0] + 1}",
            language=fence.info,
            text=fence.content,
            is_run=not _NOT_RUN.search(comments),
            status=int(status[1]) if status else None,
            shown_reply=following.content if following and following.info == "json" else None,
        )


PAGES = [Page(path) for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]]


def write_page(folder, text, name="page.md"):
    (folder / name).write_text(text)
    return Page(folder / name)
