"""The conformance suite's `cut_connections`, for any broker that a `Proxy` can stand before."""

import pytest


class CutByProxy:
    """Put this before `Conformance` among the bases, and return `cuttable(url)` from `broker`."""

    @pytest.fixture
    def cuttable(self, request, proxy):
        """Puts a proxy in a URL, for the tests that cut. The others keep their direct link."""

        def reroute(url):
            if "lose_connections" not in request.fixturenames:
                return url
            self._link = proxy(url)
            return self._link.url

        return reroute

    def cut_connections(self, broker):
        self._link.cut()
