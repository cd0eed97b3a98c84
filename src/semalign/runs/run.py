"""`Run`, through which every run folder of `train` or `fit` is read, locked and replaced.

docs/formats.md describes the folder's files.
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

RECORD = "run.json"
CONFIG = "config.yaml"
SPLIT = "split.json"
MANIFEST = "images.json"
RESULT = "result.json"
CHECKPOINT = "checkpoint.pt"
SIGNATURES = "signatures.npz"
DASSL_RECORD = "dassl_run.json"  # marks the folder of one of Dassl's own trainers, which is not a `Run`

# The files and folders that other commands derive from a run's model, and keep in its folder.
EXPORTS = ("model.safetensors", "model.onnx")
FIGURES = ("figures",)
STUDENT = ("distilled", "probabilities.npz")

_OUTDATED = "outdated"
_PENDING = ".next"  # a folder with a complete replacement, whose files have not all been moved into place yet


class Run:
    """A run folder, which need not exist yet.

    Each file is read on first use, converted if it is in an older format, and cached until the run is written.

    Args:
        path: The run folder.
        given: The current command's layers of settings. If they give a new DATASET.ROOT, stored paths under the old
            root are looked for under the new one.

    Attributes:
        path: The run folder.
        log: The path of its log file.
    """

    def __init__(self, path: str | Path, given: Sequence[Mapping[str, Any]] = ()) -> None:
        self.path = Path(path).expanduser()
        self.log = self.path / "log.txt"
        self._given = given

    @classmethod
    def resumed_by(cls, layers: Sequence[Mapping[str, Any]]) -> "Run | None":
        """Return the run that a command with these settings would resume: that in OUTPUT_DIR, or else in RESUME."""
        return cls.first_of(last_given(layers, "OUTPUT_DIR"), last_given(layers, "RESUME"), given=layers)

    @classmethod
    def first_of(cls, *paths: str, given: Sequence[Mapping[str, Any]] = ()) -> "Run | None":
        """Return the run in the first of these folders that holds one, or None. Empty paths are skipped."""
        return next((run for path in paths if path and (run := cls(path, given)).is_started), None)

    @classmethod
    def finished_below(cls, folder: Path) -> Iterator["Run"]:
        """Yield every run with a result in or below a folder. Hidden folders and a run's outdated/ are skipped."""
        for current, folders, files in os.walk(folder):
            is_a_run = RESULT in files or RECORD in files
            if RESULT in files or (_PENDING in folders and Path(current, _PENDING, RESULT).exists()):
                yield cls(current)
            folders[:] = [name for name in folders if name[0] != "." and not (is_a_run and name == _OUTDATED)]

    def file(self, name: str) -> Path:
        """Return the path to read one of the run's files from, which is in .next/ if a replacement was interrupted."""
        pending = self.path / _PENDING / name
        return pending if pending.exists() else self.path / name

    def checkpoint(self, epoch: int | None = None) -> Path:
        """Return the path of the latest checkpoint, or of the one that TRAIN.CHECKPOINT_FREQ kept for `epoch`."""
        return self.file(CHECKPOINT if epoch is None else f"checkpoint-{epoch}.pt")

    @property
    def is_started(self) -> bool:
        """Whether the folder holds a run, finished or not."""
        return self.file(RECORD).exists() and self.file(CONFIG).exists()

    @property
    def is_fit(self) -> bool:
        """Whether the run was made by `semalign fit` rather than by `semalign train`."""
        return self.settings["TRAINER.NAME"] == FIT

    @property
    def format(self) -> int:
        """The version of the format that the folder's files are in."""
        return self._stored_record["format"]

    @cached_property
    def record(self) -> RunRecord:
        """The content of run.json: the run's identity, and the keys that the user chose."""
        content = self._stored_record
        if self.format < FORMATS["run folder"]:
            return migration.convert_record(content, self.settings, self._given, self.path)
        try:
            return RunRecord(**{key: value for key, value in content.items() if key != "format"})
        except TypeError:
            raise SemAlignError(f"{self.file(RECORD)} is damaged. Get a fresh copy of the run folder.") from None

    @cached_property
    def settings(self) -> Settings:
        """The flat settings in config.yaml. A shared key that is newer than the run has its default."""
        is_old = self.format < FORMATS["run folder"]
        settings = dict(self._stored_settings)
        if is_old:
            settings = migration.convert_settings(settings, self._stored_record, self.path)
        settings = {key: option.default for key, option in SHARED_OPTIONS.items()} | settings
        if root := last_given(self._given, "DATASET.ROOT"):
            settings = {key: self._relocate(value, root) for key, value in settings.items()} | {"DATASET.ROOT": root}
        if settings["DATASET.MORE_LABELS"] and not is_old:
            settings["DATASET.MORE_LABELS"] = (str(self.file(LABELS_FILE).absolute()),)
        return settings

    def settings_for(self, options: Mapping[str, Option] | None) -> Settings:
        """Return the stored settings that the current command inherits. If it names another dataset, no DATASET key is.

        Args:
            options: The keys that the command reads, or None if it only evaluates the run.
        """
        stored = dict(self.settings)
        if options is not None:
            stored = {key: value for key, value in stored.items() if key in options and options[key].is_stored}
            if SOURCES not in self.record.chosen:
                del stored[SOURCES]  # The sources stay "all but the target", so that a new domain is noticed.
        name = last_given([stored, *self._given], "DATASET.NAME")
        if stored["DATASET.NAME"] in (name, DASSL_BENCHMARK_NAMES.get(name)):
            return stored
        return {key: value for key, value in stored.items() if not key.startswith("DATASET.")}

    @property
    def stored_root(self) -> Path:
        """The run's DATASET.ROOT when it was last written, whatever root the current command gives."""
        return Path(self._stored_settings["DATASET.ROOT"])

    def image_dir(self, root: Path) -> Path:
        """Return the folder that the run's image paths are relative to, if its DATASET.ROOT is `root`."""
        benchmark = BENCHMARKS.get(self.settings["DATASET.NAME"])
        return root / benchmark.folder / benchmark.image_folder if benchmark else root

    def manifest(self, dataset: Dataset | None = None) -> Manifest:
        """Return the run's source images, and what each was used for.

        Args:
            dataset: The dataset as it has just been read, which a run of format 1 needs because it has no images.json.
                It may be omitted for a fit, since no fit has that format.
        """
        if self.format > 1:
            return self._manifest
        assert dataset is not None
        root = Path(self.settings["DATASET.ROOT"]).expanduser().absolute()
        if dataset.image_dir.is_relative_to(root) and self.settings["DATASET.NAME"] not in BENCHMARKS:
            old_image_dir = self.stored_root / dataset.image_dir.relative_to(root)
        else:
            old_image_dir = self.image_dir(self.stored_root)
        skips_unreadable = self.settings["DATASET.SKIP_UNREADABLE"]
        return migration.manifest_of_format_1(self.file(SPLIT), self.record, old_image_dir, dataset, skips_unreadable)

    def extra_labels(self) -> ExtraLabels:
        """Return the labels that the run was given in DATASET.MORE_LABELS. They identify their images by content."""
        if not self.settings["DATASET.MORE_LABELS"]:
            return ExtraLabels()
        if self.format < FORMATS["run folder"]:
            request = DataRequest.from_config(Config(self.settings, SHARED_OPTIONS))
            return migration.read_extra_labels(request, self.stored_root)
        return ExtraLabels.read(self.file(LABELS_FILE), self.stored_root)

    @cached_property
    def result_json(self) -> dict[str, Any] | None:
        """The content of result.json exactly as it was written, or None if the run has not finished."""
        if not (file := self.file(RESULT)).exists():
            return None
        content = read_json(file, limits.RESULT_BYTES)
        check_format("result", content.get("format"), file)
        return content

    @cached_property
    def result(self) -> Result | None:
        """The run's result, converted if an older release wrote it, or None if the run has not finished."""
        if (content := self.result_json) is None:
            return None
        root = self._stored_settings["DATASET.ROOT"] if "folder" not in content and self.is_started else ""
        try:
            return Result.from_json(migration.convert_result(content, root))
        except (KeyError, TypeError) as error:
            raise SemAlignError(
                f"{self.file(RESULT)} is damaged ({error!r}). Delete it, and run the command that wrote it again."
            ) from None

    @property
    def scored_on(self) -> dict[str, Any] | None:
        """The count and digest of the images that the result was evaluated on, or None if they are unknown.

        An older result does not store them. run.json does, once a new evaluation has confirmed that result.
        """
        return (self.result.scored_on or self.record.scored_on) if self.result else None

    def refusal(self, difference: str) -> SemAlignError:
        """Return the error for a command that is not this run. `difference` completes "... holds a run with"."""
        resume, output = (Path(last_given(self._given, key)).expanduser() for key in ("RESUME", "OUTPUT_DIR"))
        cure = (
            "Leave out --resume to start a new run" if self.path == resume != output else "Choose another --output-dir"
        )
        return SemAlignError(f"{self.path} holds a run with {difference}.\n{cure}.")

    def refuse_foreign_files(self) -> None:
        """Raise `SemAlignError` if the folder holds no run, but has files that a new run would overwrite."""
        if self.file(RECORD).exists():
            return
        if self.file(DASSL_RECORD).exists():
            raise SemAlignError(f"{self.path} holds a run of one of Dassl's own trainers. Choose another --output-dir.")
        for name in (CONFIG, SPLIT, MANIFEST, RESULT, CHECKPOINT, LABELS_FILE):
            if self.file(name).exists():
                raise SemAlignError(
                    f"{self.file(name)} is not from a SemAlign run, and would be overwritten. "
                    "Choose another --output-dir."
                )

    def refuse_hiding_images(self, dataset: Dataset) -> None:
        """Raise `SemAlignError` if a new run here would hide images of the dataset, as readers skip run folders."""
        folder, root = self.path.resolve(), dataset.image_dir.resolve()
        if self.is_started or not folder.is_relative_to(root):
            return
        prefix = f"{folder.relative_to(root).as_posix()}/"
        if folder == root or any(path.startswith(prefix) for path in dataset.digests):
            raise SemAlignError(
                f"{self.path} holds images of the dataset, and later commands would skip them if it became a run "
                "folder. Choose another --output-dir."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder's lock, as every write must. This first completes any replacement that was interrupted."""
        with folder_lock(self.path):
            self._move_into_place()
            yield

    @contextmanager
    def replacing(self) -> Iterator[Path]:
        """Yield an empty staging folder, whose files replace the run's after the block: all of them, or none."""
        staging = self.path / f"{_PENDING}.partial"
        shutil.rmtree(staging, ignore_errors=True)  # A killed process may have left one.
        staging.mkdir()
        try:
            yield staging
            staging.rename(self.path / _PENDING)  # From this moment on, `file` finds the new files.
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        self._move_into_place()

    def move_to_outdated(self, names: Iterable[str], made_after: Path | None = None) -> None:
        """Move files that were derived from an earlier model to `outdated/<n>/`, so that nobody takes them for current.

        Args:
            names: Files or folders in the run folder. Any that is missing, or that a setting names, is skipped.
            made_after: Move only what is newer than this file. Anything older is the user's own.
        """
        inputs = set(map(str, self.settings.values()))
        paths = [path for name in names if (path := self.path / name).exists() and str(path.absolute()) not in inputs]
        if made_after:
            paths = [path for path in paths if path.stat().st_mtime_ns > made_after.stat().st_mtime_ns]
        if not paths:
            return
        candidates = (self.path / _OUTDATED / str(number) for number in itertools.count(1))
        folder = next(candidate for candidate in candidates if not candidate.exists())
        folder.mkdir(parents=True)
        for path in paths:
            path.rename(folder / path.name)
        logger.warning(f"Moved out-of-date output to {folder}: {join_names(path.name for path in paths)}.")
        self._forget()

    def _move_into_place(self) -> None:
        """Move a pending replacement's files into the run folder. The result goes last, as it marks a finished run."""
        if (pending := self.path / _PENDING).exists():
            for file in sorted(pending.iterdir(), key=lambda file: file.name == RESULT):
                file.replace(self.path / file.name)
            pending.rmdir()
        self._forget()

    def _forget(self) -> None:
        """Clear every cached property, so that the files are read again."""
        for name, member in vars(Run).items():
            if isinstance(member, cached_property):
                vars(self).pop(name, None)

    def _relocate(self, value: Any, root: str) -> Any:
        """Point a path under the stored root, or each in a tuple, to the new root, if it exists there."""
        if isinstance(value, tuple):
            return tuple(self._relocate(item, root) for item in value)
        if isinstance(value, str) and value.startswith(old_prefix := f"{self.stored_root}{os.sep}"):
            moved = Path(root).expanduser().absolute() / value.removeprefix(old_prefix)
            return str(moved) if moved.exists() else value
        return value

    @cached_property
    def _stored_record(self) -> dict[str, Any]:
        if not self.is_started:
            raise SemAlignError(f"{self.path} is not a run folder. Give the --output-dir of an earlier train or fit.")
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
