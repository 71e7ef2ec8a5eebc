"""MkDocs builds the manual, and a broken link or anchor fails the build."""

import re
import shutil
import subprocess
import sys

from tests.manual.samples import ROOT


def build(root, site):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "-f", ".mkdocs.yml", "-d", site]
    return subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)


def test_the_site_builds_with_the_readme_and_the_examples(tmp_path):
    done = build(ROOT, tmp_path)
    assert done.returncode == 0, done.stderr
    assert 'href="celery.html"' in (tmp_path / "index.html").read_text()
    assert 'href="examples/daemon.py.html"' in (tmp_path / "tutorial.html").read_text()
    assert "from eventbus import" in (tmp_path / "examples/daemon.py.html").read_text()
    # Python-Markdown leaves a table or a fence as text where it is stricter than GitHub.
    unrendered = re.compile(r"```|\| --- \|")
    assert [p.name for p in tmp_path.glob("*.html") if unrendered.search(p.read_text())] == []


def test_broken_links_and_a_page_outside_the_navigation_fail_the_build(tmp_path):
    for name in ("docs", "examples"):
        shutil.copytree(ROOT / name, tmp_path / name)
    for name in ("README.md", ".mkdocs.yml"):
        shutil.copy(ROOT / name, tmp_path)
    links = ["absent.md", "tutorial.md#absent", "../examples/absent.py"]
    (tmp_path / "docs/stray.md").write_text(" ".join(f"[a]({link})" for link in links))
    done = build(tmp_path, tmp_path / "site")
    assert done.returncode != 0
    assert "Aborted with 4 warnings" in done.stdout + done.stderr, done.stderr
