"""How `semalign train` starts a trainer under Dassl."""

from collections.abc import Sequence
from pathlib import Path

from dassl.config import get_cfg_default
from dassl.engine import TRAINER_REGISTRY, build_trainer
from dassl.utils import set_random_seed, setup_logger
from yacs.config import CfgNode

import semalign.datasets  # noqa: F401 (registers them)
from semalign.config.config import Config, Settings, flatten, to_cfg_node
from semalign.config.dassl_keys import KeyTranslator
from semalign.config.keys import READER_SCOPE, SHARED_OPTIONS
from semalign.config.option import Option, Role, Scope, in_scope, with_fields
from semalign.data.dataset import Dataset
from semalign.data.registry import BUILTIN_DATASETS
from semalign.errors import SemAlignError, first_line, unknown_name
from semalign.models.pretrained.weights import read_tensors
from semalign.setup.dassl_config import with_dassl_keys
from semalign.setup.resolve import build_config, parse_layers, run_config
from semalign.trainers.dassl_datasets import read_any_dataset
from semalign.trainers.dassl_runs import claim, record_of, refuse_trained_target
from semalign.trainers.trainer import MethodTrainer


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


def dassl_dataset_options() -> dict[str, Option]:
    """The keys that only Dassl's own datasets read."""
    options = _dassl_options().items()
    theirs = {key: option for key, option in options if key.startswith("DATASET.") and key not in SHARED_OPTIONS}
    return with_fields(theirs, scope=READER_SCOPE, role=Role.TASK)


def read_under_dassl(cfg: Config) -> Dataset:
    """Any dataset, from a config of ours."""
    theirs = {key: option.default for key, option in dassl_dataset_options().items()}
    settings = theirs | cfg.values
    changed = [key for key, default in theirs.items() if settings[key] != default]
    if changed and cfg.DATASET.NAME in BUILTIN_DATASETS:
        raise SemAlignError(f"{changed[0]} is for Dassl's own datasets; {cfg.DATASET.NAME} would not honour it.")
    return read_any_dataset(cfg, with_dassl_keys(settings))


def train_method(layers: Sequence[Settings], *, only_build: bool) -> None:
    ours = run_config(*layers, more_options=dassl_dataset_options())

    class Launched(MethodTrainer):
        """Not through the registry, where another program's trainer may hold the name."""

        def our_config(self, cfg: CfgNode) -> Config:
            return ours

        def read_dataset(self, settings: Config) -> Dataset:
            return read_under_dassl(settings)

    trainer = Launched(with_dassl_keys(ours.values))
    if not only_build:
        trainer.train()


def run_dassl_trainer(
    name: str, layers: Sequence[Settings], *, model_dir: str | None, epoch: int | None, only_build: bool
) -> None:
    """One of Dassl's trainers, with its own loaders, weights, checkpoints and log."""
    if name not in TRAINER_REGISTRY.registered_names():
        raise unknown_name("Dassl trainer", name, TRAINER_REGISTRY.registered_names())
    options = SHARED_OPTIONS | _dassl_options()
    given, of_readers = parse_layers(layers, KeyTranslator(options)), in_scope(SHARED_OPTIONS, Scope.DASSL)
    ours_alone = SHARED_OPTIONS.keys() - _dassl_options().keys() - of_readers.keys()
    if unheeded := [key for key in given if key in ours_alone and given[key] != options[key].default]:
        raise SemAlignError(f"Dassl's own trainers do not read {unheeded[0]}. Leave it out.")
    # The dataset, and whether its images may be mirrored, are as for our trainers. All else starts as in the paper.
    data = build_config({key: value for key, value in given.items() if key in of_readers})
    settings = {key: option.default for key, option in options.items()} | {"INPUT.TRANSFORMS": data.INPUT.TRANSFORMS}
    settings |= given | {key: data[key] for key in of_readers} | {"TRAINER.NAME": name}
    dataset = read_any_dataset(data, to_cfg_node(settings))
    settings["DATASET.SOURCE_DOMAINS"] = dataset.sources
    if not dataset.split.unlabeled:
        settings["TRAIN.COUNT_ITER"] = "train_x"
    cfg, record = to_cfg_node(settings), record_of(settings, options, dataset)
    if model_dir is not None:
        refuse_trained_target(Path(model_dir), record, dataset.targets)
    else:
        claim(Path(cfg.OUTPUT_DIR), cfg.RESUME, record, only_check=only_build)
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
