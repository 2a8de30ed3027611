"""The parts of the manual's pages that tests hold to the product."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def blocks(page):
    """The language and the text of each block of code."""
    return FENCED.findall(page.read_text())


def prose(page):
    return FENCED.sub("", page.read_text())
