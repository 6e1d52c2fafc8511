"""The manual's links lead somewhere, and its reference leaves out no public name."""

import pkgutil
import re

import pytest

from tests.conftest import ROOT
from tests.promises.documented import command_line

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("[ht]*/README.md")]


def prose_of(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors_in(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def code_in(name):
    return re.findall(r"`([^`]+)`", prose_of(ROOT / "docs" / name))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_to_a_file_and_a_heading(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchors_in(target).count(anchor) != 1):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    pages = (str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md"))
    assert [page for page in pages if f"]({page})" not in readme] == []


@pytest.mark.parametrize("part", ["", ".api", ".api.experience", ".bpe", "_rl.api"])
def test_the_python_page_has_every_public_name(part):
    public = pkgutil.resolve_name(f"metaharness{part}").__all__
    shown = {re.match(r"\w*", each)[0] for each in code_in("python.md")}
    assert sorted({*public} - shown) == []


@pytest.mark.slow
def test_the_commands_page_has_every_command():
    shown = {word for each in code_in("commands.md") for word in each.split()[:2]}
    commands = command_line().commands
    inner = [name for each in commands.values() for name in getattr(each, "commands", ())]
    assert sorted({*commands, *inner} - shown) == []
