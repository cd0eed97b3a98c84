"""Which images a run asks for, and how they are to be read and divided."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

from yacs.config import CfgNode

from semalign.config.keys import FIT


@dataclass(frozen=True, kw_only=True)
class DataRequest:
    """The seed of the split, and the keys of DATASET that a reader needs. docs/config.md explains each."""

    seed: int
    needs_labels: bool  # else a class may have fewer than were asked for, or none
    name: str
    root: str
    source_domains: Sequence[str]
    target_domains: Sequence[str]
    num_labeled: int
    split_dir: str
    layout: str
    suffixes: Sequence[str]
    table: str
    columns: Sequence[str]
    group: str
    unlisted: str
    more_labels: Sequence[str]
    classes: Sequence[str]
    literal_labels: bool
    separate_copies: bool
    val_percent: float
    val_every_class: bool
    long_tail: float
    wrong_labels: float
    skip_unreadable: bool
    cache: bool | str

    @classmethod
    def from_config(cls, cfg: CfgNode) -> "DataRequest":
        names = [field.name for field in fields(cls) if field.name not in ("seed", "needs_labels")]
        seed = cfg.DATASET.SPLIT_SEED if cfg.DATASET.SPLIT_SEED >= 0 else cfg.SEED
        keys = {name: cfg.DATASET[name.upper()] for name in names}
        return cls(seed=seed, needs_labels=cfg.TRAINER.NAME != FIT, **keys)
