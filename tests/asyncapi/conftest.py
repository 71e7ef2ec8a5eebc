import pytest

from tests.asyncapi.parser import Parser
from tests.conftest import _skip_if_missing


@pytest.fixture(scope="session")
def parser():
    with _skip_if_missing(), Parser() as parser:
        yield parser


@pytest.fixture
def checked(parser):
    """Give a bus's document, in which the official parser has found nothing wrong."""

    def checked(bus):
        document = bus.asyncapi()
        assert parser.problems(document) == []
        return document

    return checked
