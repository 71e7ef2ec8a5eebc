"""Transports from other packages, each installed into a folder that only its test can see."""

import os
import subprocess
import sys
import zipfile

import pytest

from tests.manual.samples import ROOT, file_named

MAKE_A_BUS = """
import sys
from eventbus import Bus, ConfigError

try:
    Bus(sys.argv[1])
except ConfigError as error:
    print(error)
"""


def python(site, *arguments):
    """Run Python with what is installed in `site`, and return its output."""
    done = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{site}"},
        cwd=site.parent,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def site(tmp_path):
    (site := tmp_path / "site").mkdir()
    return site


@pytest.fixture
def offer(site):
    """Installs a module `plugin` with this source, and one entry point."""

    def offer(entry_point, source):
        (info := site / "plugin-1.0.dist-info").mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: plugin\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[eventbus.transports]\n{entry_point}\n")
        (site / "plugin.py").write_text(source)

    return offer


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_the_manuals_transport_installs_and_passes_the_conformance_suite(site, tmp_path):
    (project := tmp_path / "project").mkdir()
    for name in ("eventbus_folder.py", "pyproject.toml"):
        (project / name).write_text(file_named(name))
    python(site, "-m", "build", "--wheel", "--no-isolation", project)
    (wheel,) = project.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)

    (tmp_path / "test_folder.py").write_text(file_named("test_folder.py"))
    report = python(site, "-m", "pytest", "-q", "-rap", f"--basetemp={tmp_path}/folders")
    passed = [line for line in report.splitlines() if line.startswith("PASSED")]
    assert sum("lost_connection" in line for line in passed) >= 3, report
    assert sum("killed_consumer" in line for line in passed) >= 2, report


@pytest.mark.parametrize(
    ("target", "source", "words"),
    [
        ("absent:Toy", "", "toy:// cannot be loaded from absent:Toy: ModuleNotFoundError"),
        ("plugin:Toy", "", "toy:// cannot be loaded from plugin:Toy: AttributeError"),
        ("plugin:Toy", "raise OSError('no driver')", "OSError('no driver')"),
        ("plugin:Toy", "class Toy: ...", "must name a subclass of eventbus.transports.Backend"),
        ("plugin:toy", "def toy(url): ...", "and names plugin:toy"),
    ],
)
def test_a_broken_entry_point_is_a_config_error_that_names_it(site, offer, target, source, words):
    offer(f"toy = {target}", source)
    assert words in python(site, "-c", MAKE_A_BUS, "toy://somewhere")


def test_a_plugin_cannot_replace_or_break_a_built_in_scheme(site, offer):
    offer("sqlite = plugin:Toy", "raise SystemExit('It was imported.')")
    assert python(site, "-c", MAKE_A_BUS, "sqlite:///events.db") == ""
