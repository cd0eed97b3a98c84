"""A fit's config. It has a run's keys for the data and the backbone, and none of those for training."""

from collections.abc import Sequence
from pathlib import Path

from semalign.config.config import Settings
from semalign.config.option import AUTO
from semalign.data.folder.label_table import is_review_table
from semalign.utils import limits
from semalign.utils.files import read_text, read_yaml
from semalign.utils.fingerprints import locate


def table_settings(root: str, table: str, labels: Sequence[str]) -> Settings:
    """For --table and --labels. A table that `suggest` or `audit` wrote holds more labels, under either flag."""
    settings: Settings = {}
    if table and is_review_table(Path(locate(table, root))):
        labels = [table, *labels]
    elif table:
        settings |= {"DATASET.TABLE": table, "DATASET.LAYOUT": AUTO}
    return settings | ({"DATASET.MORE_LABELS": [locate(each, root) for each in labels]} if labels else {})


def class_settings(words: Sequence[str]) -> Settings:
    """For --classes: names, a file with one on each line, or a YAML file of descriptions."""
    if len(words) != 1:
        return {"DATASET.CLASSES": [word.strip(",") for word in words]} if words else {}
    file = Path(words[0]).expanduser()
    if file.suffix.lower() in (".yaml", ".yml"):
        return {"DATASET.CLASSES": list(read_yaml(file, only_text=True)), "TRAINER.FIT.DESCRIPTIONS": str(file)}
    if file.suffix.lower() == ".txt":
        return {"DATASET.CLASSES": read_text(file, limits.YAML_BYTES).splitlines()}
    return {"DATASET.CLASSES": words[0].split(",")}
