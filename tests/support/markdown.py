"""Reads the code blocks, links and headings of the documentation."""

import re
from pathlib import Path

from markdown_it import MarkdownIt

CHECKOUT = Path(__file__).parents[2]


def _parse_page(path):
    return MarkdownIt().enable("table").parse(path.read_text("utf-8"))


def list_code_blocks(path, language, heading=None):
    """Return the fenced blocks of `language`: all of them, or those directly under `heading`."""
    blocks, current_heading, tokens = [], None, _parse_page(path)
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            current_heading = tokens[index + 1].content
        elif token.type == "fence" and token.info == language and heading in (None, current_heading):
            blocks.append(token.content)
    return blocks


def list_link_targets(path):
    children = [child for token in _parse_page(path) for child in token.children or ()]
    return [
        child.attrs.get("href") or child.attrs["src"]
        for child in children
        if child.type in ("link_open", "image")
    ]


def list_anchors(path):
    """Return the anchor of each heading, as GitHub derives it."""
    tokens = _parse_page(path)
    titles = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return [re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles]
