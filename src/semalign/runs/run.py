"""A run folder, of `train` or of `fit`: the one place that opens, locks and replaces it.

docs/formats.md describes its files.
"""

import itertools
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from semalign.config.config import Config, Settings, flatten
from semalign.config.dassl_keys import DASSL_BENCHMARK_NAMES
from semalign.config.keys import FIT, SHARED_OPTIONS
from semalign.config.merging import last_given
from semalign.config.option import Option
from semalign.data.benchmarks import BENCHMARKS
from semalign.data.dataset import LABELS_FILE, Dataset, ExtraLabels
from semalign.data.request import DataRequest
from semalign.errors import SemAlignError, join_names
from semalign.runs import migration
from semalign.runs.identity import SOURCES, RunRecord
from semalign.runs.manifest import Manifest
from semalign.runs.result import Result
from semalign.utils import limits
from semalign.utils.files import FORMATS, check_format, folder_lock, read_json, read_yaml
from semalign.utils.log import logger

RECORD, CONFIG, SPLIT, MANIFEST, RESULT = "run.json", "config.yaml", "split.json", "images.json", "result.json"
CHECKPOINT, SIGNATURES = "checkpoint.pt", "signatures.npz"
# What other commands make of a run's model, and keep in its folder.
EXPORTS, FIGURES, STUDENT = ("model.safetensors", "model.onnx"), ("figures",), ("distilled", "probabilities.npz")

_OUTDATED = "outdated"
_NEXT = ".next"  # the whole of a replacement, whose files have not all been moved into place yet


class Run:
    """What it reads, it reads once, and in today's format whatever the folder's. A write makes it read again.

    `given` has the command's layers of settings. With a new DATASET.ROOT there, the run's files among the images
    move along.
    """

    def __init__(self, path: str | Path, given: Sequence[Mapping[str, Any]] = ()) -> None:
        self.path, self._given = Path(path).expanduser(), given
        self.log = self.path / "log.txt"

    @classmethod
    def first_of(cls, *paths: str, given: Sequence[Mapping[str, Any]] = ()) -> "Run | None":
        """The first of these folders in which a run has been begun."""
        return next((run for path in paths if path and (run := cls(path, given)).is_started), None)

    @classmethod
    def finished_below(cls, folder: Path) -> Iterator["Run"]:
        """The runs with a result, anywhere below the folder. Outdated ones and unfinished writes are passed over."""
        for current, folders, files in os.walk(folder):
            is_a_run = RESULT in files or RECORD in files
            if RESULT in files or (_NEXT in folders and Path(current, _NEXT, RESULT).exists()):
                yield cls(current)
            folders[:] = [name for name in folders if name[0] != "." and not (is_a_run and name == _OUTDATED)]

    def file(self, name: str) -> Path:
        """The run's file of that name. After a kill in the middle of a replacement, the new one may still lie aside."""
        aside = self.path / _NEXT / name
        return aside if aside.exists() else self.path / name

    def checkpoint(self, epoch: int | None = None) -> Path:
        """The latest, or the one that was kept of that epoch."""
        return self.file(CHECKPOINT if epoch is None else f"checkpoint-{epoch}.pt")

    @property
    def is_started(self) -> bool:
        return self.file(RECORD).exists() and self.file(CONFIG).exists()

    @property
    def is_fit(self) -> bool:
        return self.settings["TRAINER.NAME"] == FIT

    @property
    def format(self) -> int:
        """The format that the folder's files are in."""
        return self._stored_record["format"]

    @cached_property
    def record(self) -> RunRecord:
        content = self._stored_record
        if self.format < FORMATS["run folder"]:
            return migration.record(content, self.settings, self._given, self.path)
        try:
            return RunRecord(**{key: value for key, value in content.items() if key != "format"})
        except TypeError:
            raise SemAlignError(f"{self.file(RECORD)} is damaged. Get a fresh copy of the run folder.") from None

    @cached_property
    def settings(self) -> Settings:
        """Those of its config.yaml. A key that is newer than the run stands at its default."""
        is_old, settings = self.format < FORMATS["run folder"], dict(self._stored_settings)
        if is_old:
            settings = migration.settings(settings, self._stored_record, self.path)
        settings = {key: option.default for key, option in SHARED_OPTIONS.items()} | settings
        if root := last_given(self._given, "DATASET.ROOT"):
            settings = {key: self._moved(value, root) for key, value in settings.items()} | {"DATASET.ROOT": root}
        if settings["DATASET.MORE_LABELS"] and not is_old:
            settings["DATASET.MORE_LABELS"] = (str(self.file(LABELS_FILE).absolute()),)
        return settings

    def settings_for(self, options: Mapping[str, Option] | None) -> Settings:
        """The stored values that fill in for a command that has these keys. With None, it only scores the run."""
        stored = dict(self.settings)
        if options is not None:
            stored = {key: value for key, value in stored.items() if key in options and options[key].is_stored}
            if SOURCES not in self.record.chosen:
                del stored[SOURCES]  # they stay "all but the target", so that a new domain shows
        name = last_given([stored, *self._given], "DATASET.NAME")
        if stored["DATASET.NAME"] in (name, DASSL_BENCHMARK_NAMES.get(name)):
            return stored
        return {key: value for key, value in stored.items() if not key.startswith("DATASET.")}  # of another dataset

    @property
    def stored_root(self) -> Path:
        """Where its images were when it was last written."""
        return Path(self._stored_settings["DATASET.ROOT"])

    def image_dir(self, root: Path) -> Path:
        """The folder that the paths of its images start from, under that root."""
        benchmark = BENCHMARKS.get(self.settings["DATASET.NAME"])
        return root / benchmark.folder / benchmark.image_folder if benchmark else root

    def manifest(self, today: Dataset | None = None) -> Manifest:
        """The run's source images. Any run but a fit may be of the format that needs `today`'s images to tell."""
        if self.format > 1:
            return self._manifest
        assert today is not None
        root = Path(self.settings["DATASET.ROOT"]).expanduser().absolute()
        is_below = today.image_dir.is_relative_to(root) and self.settings["DATASET.NAME"] not in BENCHMARKS
        then = self.stored_root / today.image_dir.relative_to(root) if is_below else self.image_dir(self.stored_root)
        skips = self.settings["DATASET.SKIP_UNREADABLE"]
        return migration.manifest_of_format_1(self.file(SPLIT), self.record, then, today, skips)

    def extra_labels(self) -> ExtraLabels:
        """The labels that it has had from DATASET.MORE_LABELS, by their images' content."""
        if not self.settings["DATASET.MORE_LABELS"]:
            return ExtraLabels()
        if self.format < FORMATS["run folder"]:
            request = DataRequest.from_config(Config(self.settings, SHARED_OPTIONS))
            return migration.labels_by_content(request, self.stored_root)
        return ExtraLabels.read(self.file(LABELS_FILE), self.stored_root)

    @cached_property
    def result_json(self) -> dict[str, Any] | None:
        """The content of result.json, as it was written; None if the run has not finished."""
        if not (file := self.file(RESULT)).exists():
            return None
        content = read_json(file, limits.RESULT_BYTES)
        check_format("result", content.get("format"), file)
        return content

    @cached_property
    def result(self) -> Result | None:
        if (content := self.result_json) is None:
            return None
        root = self._stored_settings["DATASET.ROOT"] if "folder" not in content and self.is_started else ""
        try:
            return Result.from_json(migration.result(content, root))
        except (KeyError, TypeError) as error:
            raise SemAlignError(
                f"{self.file(RESULT)} is damaged ({error!r}). Delete it, and run its command again."
            ) from None

    @property
    def scored_on(self) -> dict[str, Any] | None:
        """What the result was scored on. For a result that does not say, the record does once that is confirmed."""
        return (self.result.scored_on or self.record.scored_on) if self.result else None

    def refusal(self, what: str) -> SemAlignError:
        return SemAlignError(f"{self.path} holds a run with {what}.\nChoose another --output-dir.")

    def refuse_foreign_files(self) -> None:
        """Refuse a folder that holds no run, but files that one would overwrite."""
        for name in () if self.file(RECORD).exists() else (CONFIG, SPLIT, MANIFEST, RESULT, CHECKPOINT, LABELS_FILE):
            if self.file(name).exists():
                raise SemAlignError(
                    f"{self.file(name)} is not from a SemAlign run, and would be lost. Choose another --output-dir."
                )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Every write takes place in here. It first completes a replacement that a kill has interrupted."""
        with folder_lock(self.path):
            self._move_into_place()
            yield

    @contextmanager
    def replacing(self) -> Iterator[Path]:
        """Gives an empty folder. The files that are written there take the place of the run's, all of them or none."""
        staging = self.path / f"{_NEXT}.partial"
        shutil.rmtree(staging, ignore_errors=True)  # left by a kill
        staging.mkdir()
        try:
            yield staging
            staging.rename(self.path / _NEXT)  # From this moment on, `file` finds the new run.
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        self._move_into_place()

    def set_aside(self, names: Iterable[str], made_after: Path | None = None) -> None:
        """Move what was made from an earlier model into a folder under outdated/, lest it pass for current."""
        inputs = set(map(str, self.settings.values()))
        paths = [path for name in names if (path := self.path / name).exists() and str(path.absolute()) not in inputs]
        if made_after:  # what was in the folder before that file is the user's own
            paths = [path for path in paths if path.stat().st_mtime_ns > made_after.stat().st_mtime_ns]
        if not paths:
            return
        numbered = (self.path / _OUTDATED / str(number) for number in itertools.count(1))
        folder = next(each for each in numbered if not each.exists())
        folder.mkdir(parents=True)
        for path in paths:
            path.rename(folder / path.name)
        logger.warning(
            f"These are out of date, and have been moved to {folder}: {join_names(each.name for each in paths)}."
        )
        self._forget()

    def _move_into_place(self) -> None:
        if (aside := self.path / _NEXT).exists():
            for file in sorted(aside.iterdir(), key=lambda file: file.name == RESULT):  # the result comes last
                file.replace(self.path / file.name)
            aside.rmdir()
        self._forget()

    def _forget(self) -> None:
        for name, member in vars(Run).items():
            if isinstance(member, cached_property):
                vars(self).pop(name, None)

    def _moved(self, value: Any, root: str) -> Any:
        if isinstance(value, tuple):
            return tuple(self._moved(each, root) for each in value)
        if isinstance(value, str) and value.startswith(before := f"{self.stored_root}{os.sep}"):
            moved = Path(root).expanduser().absolute() / value.removeprefix(before)
            return str(moved) if moved.exists() else value
        return value

    @cached_property
    def _stored_record(self) -> dict[str, Any]:
        if not self.is_started:
            raise SemAlignError(f"{self.path} is not a run folder. Name the --output-dir of a run.")
        content = read_json(self.file(RECORD), limits.RESULT_BYTES)
        check_format("run folder", content.get("format"), self.file(RECORD))
        return content

    @cached_property
    def _stored_settings(self) -> Settings:
        stored = flatten(read_yaml(self.file(CONFIG)))
        return {key: tuple(value) if isinstance(value, list) else value for key, value in stored.items()}

    @cached_property
    def _manifest(self) -> Manifest:
        manifest = Manifest.read(self.file(MANIFEST))
        return migration.manifest_of_format_2(manifest, self.settings) if self.format == 2 else manifest
