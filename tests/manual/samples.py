"""The fenced blocks of the README and the docs."""

import re
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TESTED_APART = (
    # In tests/plugins.
    "eventbus_folder.py",
    "pyproject.toml",
    "test_folder.py",
    # In test_databases.
    "alembic/versions/eventbus.py",
    "shop/migrations/0002_eventbus.py",
    "grants.sql",
    "trigger.sql",
    # In tests/operating.
    "alerts.yml",
)


class Sample(NamedTuple):
    name: str
    language: str
    text: str


def blocks(page: str, markdown: str) -> list[Sample]:
    """All of them, indented ones too."""
    found = re.findall(r"(?ms)^ *(`{3,}|~{3,}) *([^\n]*)\n(.*?)^ *\1 *$", markdown)
    return [
        Sample(f"{page}-{number}", language or _guess(text), textwrap.dedent(text))
        for number, (_, language, text) in enumerate(found, 1)
    ]


def _guess(text: str) -> str:
    """A block with no language is taken for commands, which must then pass as such."""
    if re.search("[─│]", text):
        return "text"
    return "conf" if "max_queued_messages" in text else "sh"


SAMPLES = [sample for page in PAGES for sample in blocks(page.stem, page.read_text("utf-8"))]


def file_named(name: str) -> str:
    """The one sample whose first line is a comment with this name."""
    (text,) = (s.text for s in SAMPLES if s.text.partition("\n")[0] in (f"# {name}", f"-- {name}"))
    return text


def each(language: str) -> pytest.MarkDecorator:
    """Give a test the `text` of each sample in this language, but for those in `TESTED_APART`."""
    apart = [file_named(name) for name in TESTED_APART]
    chosen = [
        pytest.param(s.text, id=s.name)
        for s in SAMPLES
        if s.language == language and s.text not in apart
    ]
    return pytest.mark.parametrize("text", chosen)
