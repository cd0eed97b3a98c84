"""A run that has been begun: its settings for the next command, and whether that command is the same run."""

import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from semalign.config.load import build_config, last_given, options_of
from semalign.config.option import AUTO, Option
from semalign.config.tree import Settings
from semalign.data.dataset import Dataset
from semalign.data.digests import file_digests
from semalign.data.names import FOLDER
from semalign.engine import format1
from semalign.engine.identity import METHOD_CODE, identity_changes, settings_identity
from semalign.engine.manifest import Manifest, changes_in_words, training_digest
from semalign.engine.run_folder import RunFolder
from semalign.errors import SemAlignError
from semalign.methods import find_method
from semalign.methods.lookup import shipped_methods, split_reference

TRAINING_IMAGES = "training images"

_OF_ONE_COMMAND = ("OUTPUT_DIR", "RESUME", "TEST.NO_TEST")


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
        settings = self.implied | self.folder.read_settings()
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

    def check_settings(self, cfg: CfgNode) -> None:
        stored = self.implied | self.identity
        if stored["TRAINER.NAME"] in shipped_methods():
            stored.setdefault(METHOD_CODE, "")
        identity = settings_identity(cfg, self.fingerprint_bytes)
        if changes := identity_changes(stored, identity, cfg.TRAINER.NAME):
            raise self._refusal(f"other settings: {'; '.join(changes[:8])}")

    def find_images(self, dataset: Dataset, cfg: CfgNode) -> Dataset:
        """The dataset as the run had it. Refused, by name, if what it trained on has changed."""
        if (sources := self.identity["DATASET.SOURCE_DOMAINS"]) != dataset.sources:
            raise self._refusal(f"other settings: DATASET.SOURCE_DOMAINS was {sources}, now {dataset.sources}")
        if self.is_format_1:
            dataset, changes = self._find_by_name(dataset, cfg)
        elif training_digest(dataset) == self.identity[TRAINING_IMAGES]:
            return dataset
        elif self.folder.manifest.exists():
            is_drawn_here = cfg.DATASET.NAME == FOLDER and not cfg.DATASET.SPLIT_DIR
            dataset, changes = self.manifest.find_in(
                dataset, split_is_given=not is_drawn_here, separates_copies=cfg.DATASET.SEPARATE_COPIES
            )
        else:  # stopped as it began: nothing was trained, and opening the folder compares what is left
            changes = []
        if changes:
            table = f" and {cfg.DATASET.TABLE}" if cfg.DATASET.TABLE else ""
            raise self._refusal(f"other training images than {dataset.image_dir}{table}: {'; '.join(changes)}")
        return dataset

    def check_digest(self, dataset: Dataset) -> None:
        """The last word, once the unreadable images are known."""
        digest = format1.training_digest(dataset) if self.is_format_1 else training_digest(dataset)
        if digest != self.identity[TRAINING_IMAGES]:
            raise self._refusal(f"other training images than those that can be read in {dataset.image_dir}")

    @cached_property
    def manifest(self) -> Manifest:
        return Manifest.read(self.folder.manifest)

    def trained_pictures(self, dataset: Dataset, root: str) -> tuple[set[str], int]:
        """The digests of the training images, and how many images cannot be known any more."""
        if not self.is_format_1:
            return self.manifest.trained_pictures, 0
        then = self._image_dir_then(dataset, root)
        # Under another root, a file of the same name is the same image only if the old root has gone.
        digests = file_digests(then if then.is_dir() else dataset.image_dir, format1.trained_paths(self.folder.split))
        return set(digests.values()) - {""}, sum(not digest for digest in digests.values())

    def _find_by_name(self, dataset: Dataset, cfg: CfgNode) -> tuple[Dataset, list[str]]:
        if not self.folder.split.exists():
            return dataset, []
        trained, today = set(format1.trained_paths(self.folder.split)), {item.path for item in dataset.train}
        if cfg.DATASET.SKIP_UNREADABLE and format1.training_digest(dataset) != self.identity[TRAINING_IMAGES]:
            dataset = dataset.without(today - trained)
        if format1.training_digest(dataset) != self.identity[TRAINING_IMAGES]:
            changes = changes_in_words({"missing": trained - today, "new": today - trained})
            return dataset, changes or ["their labels differ"]
        then = self._image_dir_then(dataset, cfg.DATASET.ROOT)
        before = file_digests(then, trained) if then != dataset.image_dir else {}
        changed = [path for path, digest in before.items() if digest not in ("", dataset.digests[path])]
        return dataset, changes_in_words({"changed": changed})

    def _image_dir_then(self, dataset: Dataset, root: str) -> Path:
        now, then = Path(root).expanduser().absolute(), Path(self.settings()["DATASET.ROOT"])
        return then / dataset.image_dir.relative_to(now) if dataset.image_dir.is_relative_to(now) else dataset.image_dir

    def _refusal(self, what: str) -> SemAlignError:
        return SemAlignError(f"{self.folder.path} holds a run with {what}.\nChoose another --output-dir.")


def run_config(*layers: Mapping[str, Any], more_options: Mapping[str, Option] | None = None) -> CfgNode:
    """A command's config. In a run's folder, the keys that it does not give take their stored values."""
    run = EarlierRun.behind(last_given(layers, "OUTPUT_DIR"), last_given(layers, "RESUME"))
    if run is None or not run.folder.config.exists():
        return build_config(*layers, more_options=more_options)
    stored = run.settings_under(*layers)
    is_named = any("TRAINER.NAME" in layer for layer in layers)
    if not is_named and split_reference(stored["TRAINER.NAME"])[0]:  # a folder never decides what code is run
        raise SemAlignError(f"{run.folder.path} was trained by your own code. Add --trainer {stored['TRAINER.NAME']}.")
    trainer = last_given([stored, *layers], "TRAINER.NAME")
    options = options_of(find_method(trainer)) | dict(more_options or {})
    if not run.names_its_sources:
        stored.pop("DATASET.SOURCE_DOMAINS", None)  # a new domain must show
    stored = {key: value for key, value in stored.items() if key in options and key not in _OF_ONE_COMMAND}
    decided = {key for key in stored if options[key].follows_data or key == "DATASET.PROTOCOL"}
    given = [{key: value for key, value in each.items() if not (key in decided and value == AUTO)} for each in layers]
    return build_config(stored, *given, more_options=more_options)
