import re

import pytest

from actors.subscription import flow_control
from tests.manual.samples import PAGES, ROOT, SAMPLES, TESTED_APART, blocks, file_named

# In test_samples, test_commands and test_settings. A `text` block is a picture or some output.
TESTED = {"python", "sh", "toml", "ini", "yaml", "conf", "text"}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def test_every_sample_is_in_a_language_that_is_tested():
    others = [s for s in SAMPLES if s.text not in map(file_named, TESTED_APART)]
    assert [(s.name, s.language) for s in others if s.language not in TESTED] == []


@each_page
def test_every_fence_belongs_to_a_sample(page):
    text = page.read_text()
    assert len(re.findall("```+|~~~+", text)) == 2 * len(blocks(page.stem, text))


@each_page
def test_a_page_links_only_to_files_that_exist(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_names_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_the_stated_bound_on_what_waits_behind_a_key_is_the_real_one():
    (row,) = re.findall(r"\| wait behind a busy key.*", (ROOT / "docs/pools.md").read_text())
    assert f"{flow_control._MOST_BLOCKED:,} more" in row
    assert f"{flow_control._MOST_BLOCKED_BYTES >> 20} MiB" in row


def test_the_manual_says_why_failover_needs_quorum_queues():
    section = (ROOT / "docs/rabbitmq.md").read_text().partition("# Clusters\n")[2].split("\n#")[0]
    text = " ".join(section.split())
    for words in ('queue_type="quorum"', "failover", "one node", "drops"):
        assert words in text
