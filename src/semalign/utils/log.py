"""What a run says. Every message goes into the run's log file, whatever the user's logging settings are.

Each also goes to `logging.getLogger("semalign")`, where the user's level, filters and handlers apply. If none of those
handlers prints, we print it ourselves, around the progress bar.
"""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

_users_logger = logging.getLogger("semalign")


class _RunLogger(logging.Logger):
    """Stands in front of the user's logger, which would drop a message before the log file got it."""

    def isEnabledFor(self, level: int) -> bool:
        return level >= self.level

    def handle(self, record: logging.LogRecord) -> None:
        for handler in self.handlers:
            handler.handle(record)
        # A logger without handlers prints its warnings, which a transcript has done already.
        has_a_reader = _users_logger.hasHandlers() or not self.handlers
        if has_a_reader and _is_wanted(record, _users_logger.getEffectiveLevel()):
            _users_logger.handle(record)


logger = _RunLogger("semalign", logging.INFO)


def _is_wanted(record: logging.LogRecord, lowest: int) -> bool:
    # Importing Dassl calls `logging.disable(logging.WARNING)`. That is not the user's wish; any other level is.
    disabled_up_to = logging.root.manager.disable
    is_disabled = disabled_up_to != logging.WARNING and record.levelno <= disabled_up_to
    return record.levelno >= lowest and not is_disabled and not _users_logger.disabled


def _users_handlers() -> list[logging.Handler]:
    handlers = _users_logger.handlers + (logging.root.handlers if _users_logger.propagate else [])
    return [handler for handler in handlers if not isinstance(handler, logging.NullHandler)]


def _may_print(handler: logging.Handler) -> bool:
    """A handler that names no stream, such as Rich's, may print too."""
    return getattr(handler, "stream", sys.stderr) in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)


def _show(record: logging.LogRecord) -> None:
    if any(map(_may_print, _users_handlers())):
        return
    if _is_wanted(record, _users_logger.level) and _users_logger.filter(record):
        stream = sys.stderr if record.levelno >= logging.WARNING else sys.stdout  # stdout may be a table
        tqdm.write(_line(record), file=stream)
        stream.flush()


def _line(record: logging.LogRecord) -> str:
    return f"Warning: {record.getMessage()}" if record.levelno >= logging.WARNING else record.getMessage()


class LogCapture(logging.Handler):
    """Shows messages at once, and holds them until the run has earned a folder to write them in."""

    def __init__(self) -> None:
        super().__init__()
        self._held: list[str] = []
        self._path: Path | None = None

    def emit(self, record: logging.LogRecord) -> None:
        _show(record)
        self._held.append(_line(record))
        if self._path:
            self.flush_to(self._path)

    def flush_to(self, path: Path) -> None:
        with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(f"{line}\n" for line in self._held)
        self._held.clear()

    @contextmanager
    def appending_to(self, path: Path) -> Iterator[None]:
        self.flush_to(path)
        self._path = path
        try:
            yield
        finally:
            self._path = None


@contextmanager
def log_level(lowest: int) -> Iterator[None]:
    """Drops the messages below that level."""
    level, logger.level = logger.level, lowest
    try:
        yield
    finally:
        logger.level = level


@contextmanager
def capture_log() -> Iterator[LogCapture]:
    """The transcript that is being taken, or a new one."""
    for handler in logger.handlers:
        if isinstance(handler, LogCapture):
            yield handler
            return
    handler = LogCapture()
    logger.addHandler(handler)
    try:
        yield handler
    finally:
        logger.removeHandler(handler)
        handler.close()
