"""The manual's links lead somewhere, and it names what the binary offers."""

import re
import subprocess

import pytest

from support.markdown import ROOT, prose
from support.server import BINARY

MANUAL = sorted(ROOT.glob("docs/*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *MANUAL]
PAGES += sorted(ROOT.glob("examples/**/*.md"))


def links(page):
    """The file and the anchor of each relative link."""
    for target in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def help_text(*command):
    return subprocess.check_output([BINARY, *command, "--help"], text=True, timeout=60)


def undocumented(names):
    assert names
    manual = "".join(page.read_text() for page in MANUAL)
    return [name for name in names if not re.search(rf"{name}(?![\w-])", manual)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_anchors_resolve(page):
    broken = [
        f"{path}#{anchor}"
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def test_the_index_lists_every_page():
    index = ROOT / "docs" / "README.md"
    assert set(MANUAL) - {path for path, _ in links(index)} == {index}


def test_the_source_files_that_the_architecture_names_exist():
    named = re.findall(r"`([\w/]+\.rs)`", prose(ROOT / "docs" / "architecture.md"))
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_every_flag_of_serve_is_in_the_manual():
    assert undocumented(re.findall(r"^ +(?:-\w, )?(--[\w-]+)", help_text("serve"), re.M)) == []


def test_every_command_is_in_the_manual():
    listing = help_text().split("Commands:")[1].split("\n\n")[0]
    commands = re.findall(r"^  (?!help )(\w+)", listing, re.MULTILINE)
    assert undocumented([f"memwal {command}" for command in commands]) == []
