"""The folder that one run writes, and that no other may. docs/formats.md describes its files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from semalign import limits
from semalign.config.tree import Settings, flatten, nest
from semalign.errors import SemAlignError
from semalign.files import FORMATS, check_format, read_json, read_yaml, write_json, write_text


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.record = self.path / "run.json"
        self.config = self.path / "config.yaml"
        self.split = self.path / "split.json"
        self.manifest = self.path / "images.json"
        self.log = self.path / "log.txt"
        self.result = self.path / "result.json"
        self.confirmation = self.path / "scored_on.json"

    def checkpoint(self, epoch: int | None = None) -> Path:
        """The latest, or the one that was kept of that epoch."""
        return self.path / ("checkpoint.pt" if epoch is None else f"checkpoint-{epoch}.pt")

    def read_record(self) -> dict[str, Any]:
        if not self.record.exists():
            raise SemAlignError(f"{self.path} is not a run folder. Name the --output-dir of a run.")
        record = read_json(self.record, limits.RESULT_BYTES)
        check_format("run folder", record.get("format"), self.record)
        return record

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system drops the lock with the process, so a kill leaves none behind."""
        lock = FileLock(self.path / ".lock")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0)
        except Timeout:
            raise SemAlignError(
                f"Another process is writing {self.path}. Wait for it, or choose another --output-dir."
            ) from None
        except OSError as error:
            raise SemAlignError(
                f"Cannot write in {self.path}: {error.strerror}. Choose another --output-dir."
            ) from None
        try:
            yield
        finally:
            lock.release()

    def claim(self, identity: Settings, *, names_its_sources: bool) -> None:
        """Make it a new run's folder."""
        self.refuse_strays()
        record = {"format": FORMATS["run folder"], "identity": identity, "names_its_sources": names_its_sources}
        write_json(self.record, record)

    def refuse_strays(self) -> None:
        for path in (self.config, self.split, self.manifest, self.result, self.checkpoint()):
            if path.exists():
                raise SemAlignError(
                    f"{path} is not from a SemAlign run, and would be lost. Choose another --output-dir."
                )

    def write_settings(self, settings: Settings) -> None:
        plain = {key: list(value) if isinstance(value, tuple) else value for key, value in settings.items()}
        write_text(self.config, yaml.safe_dump(nest(plain), default_flow_style=None, allow_unicode=True))

    def read_settings(self) -> Settings:
        stored = flatten(read_yaml(self.config))
        return {key: tuple(value) if isinstance(value, list) else value for key, value in stored.items()}

    def scored_on(self) -> dict[str, Any] | None:
        """What the result was scored on. One that does not say so has it beside it, once that has been confirmed."""
        if not self.result.exists():
            return None
        named = read_result(self.result).get("scored_on")
        return named or (read_json(self.confirmation, limits.RESULT_BYTES) if self.confirmation.exists() else None)


def read_result(path: Path) -> dict[str, Any]:
    result = read_json(path, limits.RESULT_BYTES)
    check_format("result", result.get("format"), path)
    return result
