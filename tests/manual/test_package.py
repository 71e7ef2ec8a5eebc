import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
BROKER_LIBRARIES = {"kombu", "amqp", "paho", "proton"}


def test_the_wheel_holds_all_of_the_source_and_nothing_else(tmp_path):
    for name in ("eventbus", "actors"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    source = {str(p.relative_to(tmp_path)) for p in tmp_path.glob("*/**/*") if p.is_file()}
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation"]
    subprocess.run(build, cwd=tmp_path, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("dist/eventbus_actors-*.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert packed == source
    assert {"eventbus/py.typed", "actors/py.typed"} <= packed


def test_a_bus_in_this_process_loads_no_broker_library():
    code = "import sys, eventbus\nwith eventbus.Bus() as bus: bus.publish('a')\nprint(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "pykka" in loaded
    assert not loaded & BROKER_LIBRARIES
