import runpy
from urllib.parse import unquote, urlsplit

import pytest
import typer

from lymph_dicom.cli.main import app
from tests.support.markdown import CHECKOUT, list_anchors, list_link_targets

README_PATH = CHECKOUT / "README.md"
DOCS_PATHS = sorted(CHECKOUT.glob("docs/**/*.md"))
PAGE_PATHS = [
    README_PATH,
    CHECKOUT / "CHANGELOG.md",
    *DOCS_PATHS,
    *sorted(CHECKOUT.glob("lymph_dicom/**/*.md")),
]
PAGE_RENDERERS = runpy.run_path(str(CHECKOUT / "docs/reference/generate.py"))["PAGES"]


def format_page_id(path):
    return str(path.relative_to(CHECKOUT))


def iter_relative_links(page_path):
    """Yield the target path and the anchor of each link that stays in the repository."""
    for url in map(urlsplit, list_link_targets(page_path)):
        if not url.scheme:
            target_path = (page_path.parent / unquote(url.path)).resolve() if url.path else page_path
            yield target_path, unquote(url.fragment)


def iter_commands(command):
    yield command
    for subcommand in getattr(command, "commands", {}).values():
        yield from iter_commands(subcommand)


@pytest.mark.parametrize("path", PAGE_RENDERERS, ids=format_page_id)
def test_generated_page_matches_code(path):
    assert path.read_text("utf-8") == PAGE_RENDERERS[path]() + "\n", "run `make docs`"


@pytest.mark.parametrize("path", PAGE_PATHS, ids=format_page_id)
def test_relative_links_and_anchors_resolve(path):
    broken_links = [
        f"{target_path}#{anchor}"
        for target_path, anchor in iter_relative_links(path)
        if not target_path.exists() or (anchor and anchor not in list_anchors(target_path))
    ]
    assert broken_links == []


def test_readme_links_every_page():
    linked_paths = {target_path for target_path, _ in iter_relative_links(README_PATH)}
    assert {path.resolve() for path in DOCS_PATHS} - linked_paths == set()


def test_cli_all_parameters_have_help():
    undocumented_parameters = [
        (command.name, parameter.name)
        for command in iter_commands(typer.main.get_command(app))
        for parameter in command.params
        if not parameter.help
    ]
    assert undocumented_parameters == []
