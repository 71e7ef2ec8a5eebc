"""An application that has a module named `actors` too."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
COMMAND = ("-P", "-m", "eventbus")  # As the installed script, it has no current folder on its path.
LAYOUTS = {
    "a module": {"actors.py": "Greeter = 1"},
    "a module that uses the bus": {"actors.py": "from eventbus import Bus"},
    "a module that fails": {"actors.py": "1 / 0"},
    "a package": {"actors/__init__.py": "", "actors/model.py": "", "actors/supervision.py": ""},
}


def run(folder, files, *arguments):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    options = {"cwd": folder, "env": environment, "capture_output": True, "text": True}
    return subprocess.run([sys.executable, *arguments], check=False, timeout=60, **options)


@pytest.mark.parametrize("files", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("arguments", [("main.py",), ("-m", "eventbus", "--help")])
def test_the_import_error_names_the_clash_and_the_file(tmp_path, files, arguments):
    done = run(tmp_path, files | {"main.py": "import eventbus"}, *arguments)
    file = tmp_path / next(iter(files))
    assert done.stderr.splitlines()[-1].startswith(f"ImportError: {file} clashes with")


def test_also_where_that_module_is_the_program(tmp_path):
    done = run(tmp_path, {"actors.py": "from eventbus import Bus"}, "actors.py")
    assert f"{tmp_path / 'actors.py'} clashes with" in done.stderr.splitlines()[-1]


def test_a_plain_folder_of_that_name_does_no_harm(tmp_path):
    done = run(tmp_path, {"actors/cast.py": ""}, "-c", "import eventbus")
    assert (done.returncode, done.stderr) == (0, "")


def test_another_cause_is_not_blamed_on_a_clash(tmp_path):
    done = run(tmp_path, {"pykka.py": "1 / 0"}, "-c", "import eventbus")
    assert done.stderr.splitlines()[-1].startswith("ZeroDivisionError")


@pytest.mark.parametrize(
    ("file", "program", "target"),
    [
        ("actors.py", "from actors import Greeter", "app:bus"),
        ("actors.py", "import actors; actors.Greeter", "app:bus"),
        ("actors.py", "", "actors:bus"),
        ("actors/cast.py", "import actors.cast", "app:bus"),
        ("actors/cast.py", "", "actors.cast:bus"),
    ],
)
def test_the_command_names_the_module_that_the_bus_hides(tmp_path, file, program, target):
    done = run(tmp_path, {file: "Greeter = 1", "app.py": program}, *COMMAND, "run", target)
    assert done.returncode == 2
    assert f"{tmp_path / file.partition('/')[0]} clashes with" in " ".join(done.stderr.split())


def test_worker_processes_import_the_same_actors_as_their_parent(tmp_path):
    program = """
import sys, eventbus
sys.path.insert(0, "")
import work
with eventbus.Bus() as bus:
    bus.subscribe("double", work.double, processes=True)
    print(bus.request("double", 21))
"""
    files = {"actors.py": "", "work.py": "def double(event): return event.data * 2"}
    assert run(tmp_path, files, "-P", "-c", program).stdout == "42\n"
