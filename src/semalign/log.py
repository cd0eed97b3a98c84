"""What a run says: to the terminal around the progress bar, and into its log file."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm


class _Logger(logging.Logger):
    def isEnabledFor(self, level: int) -> bool:
        # Importing Dassl turns logging off for the whole process, and a run's log must not go with it.
        return level >= self.level


logger = _Logger("semalign", logging.INFO)


def _line(record: logging.LogRecord) -> str:
    return f"Warning: {record.getMessage()}" if record.levelno >= logging.WARNING else record.getMessage()


class Transcript(logging.Handler):
    """Shows messages at once, and holds them until the run has earned a folder to write them in."""

    def __init__(self) -> None:
        super().__init__()
        self._held: list[str] = []
        self._path: Path | None = None

    def emit(self, record: logging.LogRecord) -> None:
        stream = sys.stderr if record.levelno >= logging.WARNING else sys.stdout  # stdout may be a table
        tqdm.write(_line(record), file=stream)
        stream.flush()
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
def only_from(lowest: int) -> Iterator[None]:
    """Drops the messages below that level."""
    level, logger.level = logger.level, lowest
    try:
        yield
    finally:
        logger.level = level


@contextmanager
def transcript() -> Iterator[Transcript]:
    """The transcript that is being taken, or a new one."""
    for handler in logger.handlers:
        if isinstance(handler, Transcript):
            yield handler
            return
    handler = Transcript()
    logger.addHandler(handler)
    try:
        yield handler
    finally:
        logger.removeHandler(handler)
        handler.close()
