"""Carries the log records of a worker process to its parent's handlers.

The child's own logging configuration is left as the application makes it. A handler that the
parent has too, as when both have imported the module that adds it, is used only in the parent.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator

from actors.supervision._clock import monotonic
from eventbus._executors.process import protocol
from eventbus._executors.process.protocol import LogRequest, LogSettings

_READ_EVERY = 1.0
_SIMPLE = (str, int, float, bool, type(None))

_own_level = logging.Logger.getEffectiveLevel
_call_own_handlers = logging.Logger.callHandlers


class SettingsWatcher:
    """In the parent: reads the logging settings for one child."""

    def __init__(self) -> None:
        self._settings: LogSettings | None = None
        self._due = 0.0

    def read(self) -> LogSettings:
        """Read the logging settings as they are now."""
        named = logging.root.manager.loggerDict.copy().values()
        loggers = [logging.root, *(one for one in named if isinstance(one, logging.Logger))]
        self._due = monotonic() + _READ_EVERY
        self._settings = LogSettings(
            {one.name: one.level for one in loggers if one.level} | {"": logging.root.level},
            frozenset(_identity(one, handler) for one in loggers for handler in one.handlers),
        )
        return self._settings

    def changed(self) -> LogSettings | None:
        """The settings, if they have changed since the last read. It checks once a second."""
        last = self._settings
        return self._settings if monotonic() >= self._due and self.read() != last else None


def handle(request: LogRequest) -> None:
    """In the parent: log a child's record, as far as the levels and filters here allow."""
    record = logging.makeLogRecord(request.attributes)
    for name, frame in request.pickled.items():
        with contextlib.suppress(Exception):  # Its `repr` stays.
            setattr(record, name, protocol.unpack(frame))
    if request.thrown is not None:
        error = request.thrown.as_exception()
        record.exc_info, record.exc_text = (type(error), error, None), request.thrown.trace
    logger = logging.getLogger(record.name)
    if logger.isEnabledFor(record.levelno) and (logger.hasHandlers() or not request.handled):
        logger.handle(record)


class RecordSender:
    """In the child: sends the parent each record that the parent's levels let through.

    It replaces two methods of `Logger`. A handler on the root would miss the loggers that do not
    propagate, and `dictConfig` would remove it.
    """

    def __init__(self, settings: LogSettings, send: Callable[[LogRequest], bool]) -> None:
        self._send = send

        def level(logger: logging.Logger) -> int:
            return min(_own_level(logger), self._parents_level(logger))

        def call_handlers(logger: logging.Logger, record: logging.LogRecord) -> None:
            self._call_handlers(logger, record)

        self.follow(settings)
        for name, method in (("getEffectiveLevel", level), ("callHandlers", call_handlers)):
            setattr(logging.Logger, name, method)

    def follow(self, settings: LogSettings) -> None:
        """Use these settings of the parent from now on."""
        self._settings = settings
        logging.root.setLevel(logging.root.level)  # This clears each logger's cached level.

    def _parents_level(self, logger: logging.Logger) -> int:
        name = protocol.parents_name(logger.name)
        while name not in self._settings.levels:
            name = name.rpartition(".")[0]
        return self._settings.levels[name]

    def _call_handlers(self, logger: logging.Logger, record: logging.LogRecord) -> None:
        wanted_here = record.levelno >= _own_level(logger)
        own = [h for h in self._own_handlers(logger) if wanted_here and record.levelno >= h.level]
        try:
            wanted = record.levelno >= self._parents_level(logger)
            sent = wanted and self._send(_request(record, handled=bool(own)))
        except Exception:  # Such as wrong arguments for the message, which a handler reports.
            wanted, sent = True, False
        if wanted and not sent:
            _call_own_handlers(logger, record)
        else:
            for handler in own:
                handler.handle(record)

    def _own_handlers(self, logger: logging.Logger | None) -> Iterator[logging.Handler]:
        while logger is not None:
            for handler in logger.handlers:
                if _identity(logger, handler) not in self._settings.handlers:
                    yield handler
            logger = logger.parent if logger.propagate else None


def _identity(logger: logging.Logger, handler: logging.Handler) -> tuple[str, str, str]:
    stream = getattr(handler, "stream", None)
    destination = getattr(handler, "baseFilename", None) or getattr(stream, "name", "")
    return protocol.parents_name(logger.name), type(handler).__qualname__, str(destination)


def _request(record: logging.LogRecord, *, handled: bool) -> LogRequest:
    # Libraries for structured logging pass a dict as the message, for their formatters.
    message = record.msg if type(record.msg) is dict and not record.args else record.getMessage()
    name = protocol.parents_name(record.name)
    attributes = vars(record) | {"name": name, "msg": message, "args": None, "exc_info": None}
    pickled = {}
    for key, value in attributes.items():
        if type(value) not in _SIMPLE:
            attributes[key] = repr(value)
            with contextlib.suppress(Exception):
                pickled[key] = protocol.pack(value)
    error = record.exc_info[1] if record.exc_info else None
    thrown = None if error is None else protocol.Thrown.of(error)
    return LogRequest(attributes | {"args": ()}, pickled, thrown, handled)
