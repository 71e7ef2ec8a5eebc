"""Every Python sample in the README and the docs runs as it stands."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SAMPLES = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text()), 1)
}
# A handler's error is logged and not raised, so an exit code alone would hide it.
PLANNED_FAILURES = ("raise ", "Supervisor")


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_runs(name, request, tmp_path):
    code = SAMPLES[name]
    if "amqp://localhost" in code or "amqp1://localhost" in code:
        url = request.getfixturevalue("vhost4").url
        code = code.replace("amqp://localhost", url)
        code = code.replace("amqp1://localhost", url.replace("amqp:", "amqp1:"))
    if "mqtt://localhost" in code:
        code = code.replace("mqtt://localhost", request.getfixturevalue("mqtt_url"))
    (script := tmp_path / "sample.py").write_text(code)
    runner = ["-m", "pytest", "-q"] if re.search(r"(?m)^(def test_|class Test)", code) else []
    if "def test_" in code:
        runner += ["-p", "no:eventbus", "-p", "eventbus.testing._plugin"]
    done = subprocess.run(
        [sys.executable, *runner, script],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=100,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    if not any(sign in code for sign in PLANNED_FAILURES):
        assert "Traceback" not in done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_links_only_to_files_that_exist(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_names_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
