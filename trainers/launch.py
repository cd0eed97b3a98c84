"""How `semalign train` starts a trainer under Dassl."""

from collections.abc import Sequence
from pathlib import Path

from dassl.config import get_cfg_default
from dassl.engine import TRAINER_REGISTRY, build_trainer
from dassl.utils import set_random_seed, setup_logger
from yacs.config import CfgNode

import semalign.datasets  # noqa: F401 (registers them)
from semalign.config.keys import SHARED_OPTIONS
from semalign.config.option import Option
from semalign.config.translation import Translator
from semalign.config.tree import Settings, flatten, frozen
from semalign.data.dataset import Dataset
from semalign.data.readers import READERS
from semalign.engine.configure import run_config, settings_from
from semalign.engine.dassl_config import with_dassls_keys
from semalign.errors import SemAlignError, first_line, unknown
from semalign.models.weights import read_tensors

from .foreign_data import read_any_dataset
from .host import MethodHost

_OURS_ALONE = (
    "MODEL.BACKBONE.WEIGHTS",
    "MODEL.BACKBONE.TRAINED_BLOCKS",
    "MODEL.BACKBONE.LAYER_DECAY",
    "TRAIN.CHECKPOINT_SECONDS",
    "TRAIN.MAX_STEPS",
    "TRAIN.PRECISION",
    "TRAIN.COMPILE",
    "TRAIN.EPOCH_STEPS",
    "DATASET.SKIP_UNREADABLE",
    "DATALOADER.TRAIN_X.BALANCED",
    "INPUT.FIT",
    "INPUT.VALUE_RANGE",
)
_DASSL_CANNOT_DECIDE = (
    *("DATALOADER.TRAIN_X.SAMPLER", "INPUT.SIZE", "INPUT.PIXEL_MEAN", "INPUT.PIXEL_STD"),
    *("OPTIM.NAME", "OPTIM.LR_SCHEDULER"),
)


def _dassl_options() -> dict[str, Option]:
    """Dassl's keys, at our defaults where we have one, with none of our restrictions."""
    options = {}
    for key, default in flatten(get_cfg_default()).items():
        value = SHARED_OPTIONS[key].default if key in SHARED_OPTIONS else default
        value = tuple(value) if isinstance(value, list) else value
        numbers = {"MODEL.HEAD.HIDDEN_LAYERS": int}
        options[key] = Option(
            value, "Dassl's", item=type(value[0]) if isinstance(value, tuple) and value else numbers.get(key, str)
        )
    return options


def dassls_dataset_options() -> dict[str, Option]:
    """The keys that only Dassl's own datasets read."""
    options = _dassl_options().items()
    return {key: option for key, option in options if key.startswith("DATASET.") and key not in SHARED_OPTIONS}


def read_under_dassl(cfg: CfgNode) -> Dataset:
    """Any dataset, from a config of ours."""
    theirs = {key: option.default for key, option in dassls_dataset_options().items()}
    settings = theirs | flatten(cfg)
    changed = [key for key, default in theirs.items() if settings[key] != default]
    if changed and cfg.DATASET.NAME in READERS:
        raise SemAlignError(f"{changed[0]} is for Dassl's own datasets; {cfg.DATASET.NAME} would not honour it.")
    return read_any_dataset(with_dassls_keys(frozen(settings)))


def train_ours(layers: Sequence[Settings], *, only_build: bool) -> None:
    ours = run_config(*layers, more_options=dassls_dataset_options())

    class Launched(MethodHost):
        """Not through the registry, where another program's trainer may hold the name."""

        def our_config(self, cfg: CfgNode) -> CfgNode:
            return ours

        def read_dataset(self) -> Dataset:
            return read_under_dassl(ours)

    trainer = Launched(with_dassls_keys(ours))
    if not only_build:
        trainer.train()


def run_dassls_own(
    name: str, layers: Sequence[Settings], *, model_dir: str | None, epoch: int | None, only_build: bool
) -> None:
    """One of Dassl's trainers, with its own loaders, weights, checkpoints and log."""
    if name not in TRAINER_REGISTRY.registered_names():
        raise unknown("Dassl trainer", name, TRAINER_REGISTRY.registered_names())
    papers = {key: SHARED_OPTIONS[key].default for key in (*_OURS_ALONE, *_DASSL_CANNOT_DECIDE)}
    settings = settings_from([papers, *layers], Translator(SHARED_OPTIONS | _dassl_options())) | {"TRAINER.NAME": name}
    if unheeded := [key for key in _OURS_ALONE if settings[key] != SHARED_OPTIONS[key].default]:
        raise SemAlignError(f"Dassl's own trainers do not read {unheeded[0]}. Leave it out.")
    dataset = read_any_dataset(frozen(settings))
    settings["DATASET.SOURCE_DOMAINS"] = dataset.sources
    if not dataset.split.unlabeled:
        settings["TRAIN.COUNT_ITER"] = "train_x"
    cfg = frozen(settings)
    set_random_seed(cfg.SEED)
    setup_logger(cfg.OUTPUT_DIR)
    print("Engine: dassl")
    try:
        trainer = build_trainer(cfg)
    except (AssertionError, ValueError) as error:
        raise SemAlignError(
            f"Dassl's {name} refuses these settings: {first_line(error)}. See its check_cfg."
        ) from error
    if model_dir is not None:
        # Dassl's load_model crashes on a checkpoint without a validation score.
        for part in trainer.get_model_names():
            file = Path(model_dir, part, f"model.pth.tar-{epoch or cfg.OPTIM.MAX_EPOCH}")
            trainer._models[part].load_state_dict(read_tensors(file))
        trainer.test()
    elif not only_build:
        trainer.train()
