"""A run that has been begun: its settings for the next command, and whether that command is the same run."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from semalign.config.keys import SHARED_OPTIONS
from semalign.config.layers import last_given
from semalign.config.tree import Settings
from semalign.data.dataset import Dataset
from semalign.data.digests import file_digests
from semalign.data.names import FOLDER
from semalign.data.request import DataRequest
from semalign.errors import SemAlignError
from semalign.runs import format1
from semalign.runs.folder import RunFolder
from semalign.runs.identity import Setup
from semalign.runs.manifest import Manifest, changes_in_words, training_digest

TRAINING_IMAGES = "training images"


class EarlierRun:
    def __init__(self, path: str | Path) -> None:
        self.folder = RunFolder(path)
        record = self.folder.read_record()
        self.is_format_1: bool = record["format"] == 1
        self.identity: Settings = record["identity"]
        self.names_its_sources: bool = record.get("names_its_sources", True)
        self.implied = format1.implied_settings(self.identity) if self.is_format_1 else {}
        self.fingerprint_bytes = format1.FINGERPRINT_BYTES if self.is_format_1 else None

    @classmethod
    def behind(cls, output_dir: str, resume: str = "") -> "EarlierRun | None":
        """The run that a command would carry on."""
        return next((cls(path) for path in (output_dir, resume) if path and RunFolder(path).record.exists()), None)

    def settings(self, root: str = "") -> Settings:
        """Those of its config.yaml. With the root that its images have now, the files among them move along."""
        defaults = {key: option.default for key, option in SHARED_OPTIONS.items()}  # of the keys that are newer
        settings = defaults | self.implied | self.folder.read_settings()
        if not root:
            return settings
        before = settings["DATASET.ROOT"] + os.sep
        for key, value in settings.items():
            if isinstance(value, str) and value.startswith(before):
                moved = Path(root).expanduser().absolute() / value.removeprefix(before)
                settings[key] = str(moved) if moved.exists() else value
        return settings | {"DATASET.ROOT": root}

    def settings_under(self, *layers: Mapping[str, Any]) -> Settings:
        """Those that still hold for a command that gives these: another dataset takes none of this one's."""
        stored = self.settings(last_given(layers, "DATASET.ROOT"))
        if last_given([stored, *layers], "DATASET.NAME") == stored["DATASET.NAME"]:
            return stored
        return {key: value for key, value in stored.items() if not key.startswith("DATASET.")}

    def check_settings(self, setup: Setup) -> None:
        if changes := setup.changes_from(self.implied | self.identity, self.fingerprint_bytes):
            raise self.refusal(f"other settings: {'; '.join(changes[:8])}")

    def find_images(self, dataset: Dataset, request: DataRequest) -> Dataset:
        """The dataset as the run had it. Refused, by name, if what it trained on has changed."""
        if (sources := self.identity["DATASET.SOURCE_DOMAINS"]) != dataset.sources:
            raise self.refusal(f"other settings: DATASET.SOURCE_DOMAINS was {sources}, now {dataset.sources}")
        if self.identity.get("MODEL.INIT_WEIGHTS") and self.folder.manifest.exists():
            dataset = replace(dataset, inherited=self.manifest.inherited)
        if self.is_format_1:
            dataset, changes = self._find_by_name(dataset, request)
        elif training_digest(dataset) == self.identity[TRAINING_IMAGES]:
            return dataset
        elif self.folder.manifest.exists():
            is_drawn_here = request.name == FOLDER and not request.split_dir
            dataset, changes = self.manifest.find_in(
                dataset, split_is_given=not is_drawn_here, separates_copies=request.separate_copies
            )
        else:  # stopped as it began: nothing was trained, and opening the folder compares what is left
            changes = []
        if changes:
            table = f" and {request.table}" if request.table else ""
            raise self.refusal(f"other training images than {dataset.image_dir}{table}: {'; '.join(changes)}")
        return dataset

    def check_digest(self, dataset: Dataset) -> None:
        """The last word, once the unreadable images are known."""
        digest = format1.training_digest(dataset) if self.is_format_1 else training_digest(dataset)
        if digest != self.identity[TRAINING_IMAGES]:
            raise self.refusal(f"other training images than those that can be read in {dataset.image_dir}")

    @cached_property
    def manifest(self) -> Manifest:
        return Manifest.read(self.folder.manifest)

    def trained_pictures(self, dataset: Dataset, root: str) -> tuple[set[str], int]:
        """The digests of the training images, and how many images cannot be known any more."""
        if not self.is_format_1:
            return self.manifest.trained_pictures | self.manifest.inherited, 0
        then = self._image_dir_then(dataset, root)
        # Under another root, a file of the same name is the same image only if the old root has gone.
        digests = file_digests(then if then.is_dir() else dataset.image_dir, format1.trained_paths(self.folder.split))
        return set(digests.values()) - {""}, sum(not digest for digest in digests.values())

    def _find_by_name(self, dataset: Dataset, request: DataRequest) -> tuple[Dataset, list[str]]:
        if not self.folder.split.exists():
            return dataset, []
        trained, today = set(format1.trained_paths(self.folder.split)), {item.path for item in dataset.train}
        if request.skip_unreadable and format1.training_digest(dataset) != self.identity[TRAINING_IMAGES]:
            dataset = dataset.without(today - trained)
        if format1.training_digest(dataset) != self.identity[TRAINING_IMAGES]:
            changes = changes_in_words({"missing": trained - today, "new": today - trained})
            return dataset, changes or ["their labels differ"]
        then = self._image_dir_then(dataset, request.root)
        before = file_digests(then, trained) if then != dataset.image_dir else {}
        changed = [path for path, digest in before.items() if digest not in ("", dataset.digests[path])]
        return dataset, changes_in_words({"changed": changed})

    def _image_dir_then(self, dataset: Dataset, root: str) -> Path:
        now, then = Path(root).expanduser().absolute(), Path(self.settings()["DATASET.ROOT"])
        return then / dataset.image_dir.relative_to(now) if dataset.image_dir.is_relative_to(now) else dataset.image_dir

    def refusal(self, what: str) -> SemAlignError:
        return SemAlignError(f"{self.folder.path} holds a run with {what}.\nChoose another --output-dir.")
