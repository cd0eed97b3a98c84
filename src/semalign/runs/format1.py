"""What a run folder of format 1 does not say, and how it recognised its files."""

from pathlib import Path

from semalign import limits
from semalign.config.tree import Settings
from semalign.data.dataset import Dataset
from semalign.data.names import FOLDER, ONE_DOMAIN
from semalign.files import digest_of, read_json

FINGERPRINT_BYTES = 64 * limits.MIB  # of a weights file, from its start
SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm"),
    *(".heic", ".heif", ".avif", ".dcm"),
)


def implied_settings(identity: Settings) -> Settings:
    """The later keys, at the values that keep the run's split, held-out images and length."""
    settings: Settings = {
        "DATASET.PROTOCOL": "paper",
        "DATASET.SEPARATE_COPIES": False,
        "DATASET.VAL_EVERY_CLASS": False,
        "DATALOADER.TRAIN_X.BALANCED": False,
        "TRAIN.EPOCH_STEPS": 0,
        "INPUT.VALUE_RANGE": (),
        "INPUT.FIT": "crop",
    }
    if identity["DATASET.NAME"] != FOLDER:
        return settings
    settings |= {"INPUT.FIT": "whole", "DATASET.LITERAL_LABELS": True}
    if identity["DATASET.TABLE"]:
        return settings | {"DATASET.COLUMNS": ("path", "label", "domain", "none")}
    layout = "class" if identity["DATASET.SOURCE_DOMAINS"] == [ONE_DOMAIN] else "domain/class"
    return settings | {"DATASET.LAYOUT": layout, "DATASET.SUFFIXES": SUFFIXES}


def training_digest(dataset: Dataset) -> str:
    """Of names and labels, not of content."""
    return digest_of([dataset.class_names, dataset.split.labeled, [item.path for item in dataset.split.unlabeled]])


def trained_paths(split_file: Path) -> list[str]:
    split = read_json(split_file, limits.LIST_BYTES)
    return [path for path, *_ in split["train_x"] + split["train_u"]]
