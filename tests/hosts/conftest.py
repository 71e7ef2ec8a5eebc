from tests.core.conftest import make_bus, url

__all__ = ["make_bus", "url"]
