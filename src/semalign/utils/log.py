"""The package's logger, and the capture of its messages for a run's log file.

Every message goes into the run's log file, however the calling program has configured logging. Each also goes to
`logging.getLogger("semalign")`, where that program's level, filters and handlers apply. If none of its handlers prints
to the console, the message is printed here, without disturbing a progress bar.
"""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

_user_logger = logging.getLogger("semalign")


class _RunLogger(logging.Logger):
    """Sits in front of the user's logger, whose level could drop a message before it reached the log file."""

    def isEnabledFor(self, level: int) -> bool:
        return level >= self.level

    def handle(self, record: logging.LogRecord) -> None:
        for handler in self.handlers:
            handler.handle(record)
        # A logger without handlers prints warnings by itself, which would repeat what a `LogCapture` has printed.
        should_forward = _user_logger.hasHandlers() or not self.handlers
        if should_forward and _is_enabled(record, _user_logger.getEffectiveLevel()):
            _user_logger.handle(record)


logger = _RunLogger("semalign", logging.INFO)


class LogCapture(logging.Handler):
    """A handler that prints each message at once, and buffers it until the run has a folder for its log file."""

    def __init__(self) -> None:
        super().__init__()
        self._buffer: list[str] = []
        self._path: Path | None = None

    def emit(self, record: logging.LogRecord) -> None:
        """Print the message, and append it to the log file or, if there is none yet, to the buffer."""
        _print(record)
        self._buffer.append(_format(record))
        if self._path:
            self.flush_to(self._path)

    def flush_to(self, path: Path) -> None:
        """Append the buffered messages to a file, and empty the buffer."""
        with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(f"{line}\n" for line in self._buffer)
        self._buffer.clear()

    @contextmanager
    def appending_to(self, path: Path) -> Iterator[None]:
        """Append the buffered messages to a file, and then each message that is logged inside the block."""
        self.flush_to(path)
        self._path = path
        try:
            yield
        finally:
            self._path = None


@contextmanager
def capture_log() -> Iterator[LogCapture]:
    """Print and buffer the messages that are logged inside the block. Nested blocks use the outermost `LogCapture`."""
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


@contextmanager
def log_level(min_level: int) -> Iterator[None]:
    """Drop the messages below `min_level` that are logged inside the block."""
    previous = logger.level
    logger.level = min_level
    try:
        yield
    finally:
        logger.level = previous


def _is_enabled(record: logging.LogRecord, min_level: int) -> bool:
    """Return whether the user's logging settings let a record through."""
    # Importing Dassl calls `logging.disable(logging.WARNING)`, so that level is ignored. Any other is the user's.
    disabled_up_to = logging.root.manager.disable
    is_disabled = disabled_up_to != logging.WARNING and record.levelno <= disabled_up_to
    return record.levelno >= min_level and not is_disabled and not _user_logger.disabled


def _user_handlers() -> list[logging.Handler]:
    handlers = _user_logger.handlers + (logging.root.handlers if _user_logger.propagate else [])
    return [handler for handler in handlers if not isinstance(handler, logging.NullHandler)]


def _may_print(handler: logging.Handler) -> bool:
    """Return whether a handler may write to the console. One without a `stream`, such as Rich's, is assumed to."""
    return getattr(handler, "stream", sys.stderr) in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)


def _print(record: logging.LogRecord) -> None:
    """Print a record, unless one of the user's handlers will."""
    if any(map(_may_print, _user_handlers())):
        return
    if _is_enabled(record, _user_logger.level) and _user_logger.filter(record):
        # Warnings go to stderr, because stdout may hold a table that another program reads.
        stream = sys.stderr if record.levelno >= logging.WARNING else sys.stdout
        tqdm.write(_format(record), file=stream)
        stream.flush()


def _format(record: logging.LogRecord) -> str:
    return f"Warning: {record.getMessage()}" if record.levelno >= logging.WARNING else record.getMessage()
