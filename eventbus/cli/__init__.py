"""The `eventbus` command."""

import sys

_EXTRA = ("click", "rich", "prometheus_client", "opentelemetry.exporter", "watchfiles")


def main() -> None:
    """Run the command that `sys.argv` names, and exit."""
    try:
        from eventbus.cli._app import app

        app(prog_name="eventbus")
    except ModuleNotFoundError as error:
        if not f"{error.name}.".startswith(tuple(f"{name}." for name in _EXTRA)):
            raise
        sys.exit(
            f"The eventbus command needs {error.name}, which is in the extra 'cli'. "
            "Install it with: pip install 'eventbus-actors[cli]'"
        )
