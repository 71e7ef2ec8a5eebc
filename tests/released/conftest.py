"""Fixtures that run the released code beside the current code."""

import contextlib
import functools
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pika
import pytest

from tests.support import free_port

pytest.register_assert_rewrite("tests.released.helpers")

from tests.released import service  # noqa: E402
from tests.released.helpers import ROOT, environment  # noqa: E402

RELEASE = "b77b5a53f6643782e37068d65ada5c260f39f8fe"
"""The commit of release 0.1.0."""


class ReleasedService:
    """Has the methods of `Service`, and runs them in a subprocess on the released source."""

    def __init__(self, process):
        self._process = process

    def __getattr__(self, name):
        return functools.partial(self._call, name)

    def _call(self, name, /, *arguments, **options):
        print(json.dumps([name, arguments, options]), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        assert line, "The released service has ended. See the captured standard error."
        answer = json.loads(line)
        assert "error" not in answer, f"The released service failed:\n{answer['error']}"
        return answer["result"]


@pytest.fixture(scope="session")
def released_source(tmp_path_factory):
    """A folder with the packages `eventbus` and `actors` as they were released."""
    folder = tmp_path_factory.mktemp("released")
    archive = folder / "source.zip"
    command = ["git", "archive", "--output", archive, RELEASE, "eventbus", "actors"]
    try:
        subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", str(error)).strip()
        reason = f"This test needs git and a full clone, with the commit {RELEASE[:7]}: {cause}"
        if os.environ.get("CI", "").lower() in ("true", "1"):
            pytest.fail(reason)
        pytest.skip(reason)
    with zipfile.ZipFile(archive) as files:
        files.extractall(folder)
    return folder


@pytest.fixture
def released(released_source):
    """A `Service` on the released code, not yet started."""
    with subprocess.Popen(
        [sys.executable, "-P", service.__file__],
        cwd=released_source,
        env=environment(released_source),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            remote = ReleasedService(process)
            assert {Path(file).parents[1] for file in remote.source_files()} == {released_source}
            yield remote
        finally:
            process.kill()


@pytest.fixture
def current():
    """A `Service` on the current code, not yet started. Name it after the test's brokers."""
    local = service.Service()
    yield local
    local.stop()


@pytest.fixture(scope="session")
def absent_broker():
    """The URL of a broker that is away."""
    return f"amqp://127.0.0.1:{free_port()}"


@pytest.fixture
def channel(vhost4):
    """A pika channel with confirms, on the test's virtual host."""
    connection = pika.BlockingConnection(pika.URLParameters(vhost4.url))
    channel = connection.channel()
    channel.confirm_delivery()
    yield channel
    with contextlib.suppress(pika.exceptions.AMQPError):
        connection.close()
