"""The entry points through which `semalign train` runs under Dassl.

`train_method` trains a SemAlign method on Dassl's engine. `run_dassl_trainer` runs one of Dassl's own trainers, as
`--trainer dassl:NAME` asks.
"""

from collections.abc import Sequence
from pathlib import Path

from dassl.config import get_cfg_default
from dassl.engine import TRAINER_REGISTRY, build_trainer
from dassl.utils import set_random_seed, setup_logger
from yacs.config import CfgNode

import semalign.datasets  # noqa: F401 (importing it registers the datasets)
from semalign.config.config import Config, Settings, flatten, to_cfg_node
from semalign.config.dassl_keys import KeyTranslator
from semalign.config.keys import READER_SCOPE, SHARED_OPTIONS
from semalign.config.option import Option, Role, Scope, in_scope, with_fields
from semalign.data.dataset import Dataset
from semalign.data.registry import BUILTIN_DATASETS
from semalign.errors import SemAlignError, first_line, unknown_name
from semalign.models.pretrained.weights import read_tensors
from semalign.runs.run import Run
from semalign.setup.dassl_config import with_dassl_keys
from semalign.setup.resolve import build_config, parse_layers, run_config
from semalign.trainers.dassl_datasets import read_any_dataset
from semalign.trainers.dassl_runs import claim_folder, make_record, refuse_trained_target
from semalign.trainers.trainer import MethodTrainer

_EMPTY_LIST_ITEM_TYPES = {"MODEL.HEAD.HIDDEN_LAYERS": int}  # Dassl's other lists that start empty hold text.


def train_method(layers: Sequence[Settings], *, only_build: bool) -> None:
    """Train a SemAlign method on Dassl's engine.

    Args:
        layers: The command's settings. Later layers win.
        only_build: Whether to stop after building and checking everything, as `--no-train` does.
    """
    resolved = run_config(*layers, more_options=dassl_dataset_options())

    class CommandTrainer(MethodTrainer):
        """A trainer for this command alone. In Dassl's registry, another program may hold the method's name."""

        def resolve_config(self, cfg: CfgNode) -> Config:
            return resolved

        def read_dataset(self, settings: Config) -> Dataset:
            return read_under_dassl(settings)

    trainer = CommandTrainer(with_dassl_keys(resolved.values))
    if not only_build:
        trainer.train()


def run_dassl_trainer(
    name: str, layers: Sequence[Settings], *, model_dir: str | None, epoch: int | None, only_build: bool
) -> None:
    """Train or evaluate one of Dassl's own trainers, with Dassl's data loaders, weights, checkpoints and log.

    Args:
        name: The trainer's name in Dassl's registry.
        layers: The command's settings. Later layers win.
        model_dir: The folder of a model to evaluate, or None to train.
        epoch: The epoch to evaluate, or None for the latest.
        only_build: Whether to stop before training, as `--no-train` does.

    Raises:
        SemAlignError: If the trainer is unknown, if it would ignore or refuses a setting, if the output folder holds
            another run, or if the model to evaluate was trained on the target domain.
    """
    if name not in TRAINER_REGISTRY.registered_names():
        raise unknown_name("Dassl trainer", name, TRAINER_REGISTRY.registered_names())
    if run := Run.resumed_by(layers):
        raise SemAlignError(f"{run.path} holds a SemAlign run, which Dassl's trainers cannot use. Name another.")
    dassl_options = _dassl_options()
    options = SHARED_OPTIONS | dassl_options
    given = parse_layers(layers, KeyTranslator(options))
    reader_keys = in_scope(SHARED_OPTIONS, Scope.DASSL).keys()
    semalign_only = SHARED_OPTIONS.keys() - dassl_options.keys() - reader_keys
    if ignored := [key for key in given if key in semalign_only and given[key] != options[key].default]:
        raise SemAlignError(f"Dassl's own trainers do not read {ignored[0]}. Leave it out.")

    # The dataset, and whether its images may be flipped, are as for SemAlign's methods. All else defaults to the paper.
    data_cfg = build_config({key: value for key, value in given.items() if key in reader_keys})
    settings = {key: option.default for key, option in options.items()}
    settings["INPUT.TRANSFORMS"] = data_cfg.INPUT.TRANSFORMS
    settings |= given | {key: data_cfg[key] for key in reader_keys} | {"TRAINER.NAME": name}
    dataset = read_any_dataset(data_cfg, to_cfg_node(settings))
    settings["DATASET.SOURCE_DOMAINS"] = dataset.sources
    if not dataset.split.unlabeled:
        settings["TRAIN.COUNT_ITER"] = "train_x"
    cfg = to_cfg_node(settings)

    record = make_record(settings, options, dataset)
    if model_dir is not None:
        refuse_trained_target(Path(model_dir), record, dataset.targets)
    else:
        claim_folder(Path(cfg.OUTPUT_DIR), cfg.RESUME, record, only_check=only_build)
    set_random_seed(cfg.SEED)
    setup_logger(cfg.OUTPUT_DIR)
    print("Engine: dassl")
    try:
        trainer = build_trainer(cfg)
    except (AssertionError, ValueError) as error:
        raise SemAlignError(
            f"Dassl's {name} refuses these settings: {first_line(error)}.\n"
            "Its `check_cfg` shows what it requires. Dassl also needs enough images to fill each BATCH_SIZE."
        ) from error
    if model_dir is not None:
        # Dassl's load_model crashes on a checkpoint without a validation score.
        for model_name in trainer.get_model_names():
            file = _checkpoint(Path(model_dir, model_name), epoch)
            trainer._models[model_name].load_state_dict(read_tensors(file))
        trainer.test()
    elif not only_build:
        trainer.train()


def read_under_dassl(cfg: Config) -> Dataset:
    """Read the dataset that a SemAlign config names, which may be any that is registered with Dassl.

    Raises:
        SemAlignError: If the dataset cannot be read, or if it is SemAlign's and a key for Dassl's datasets is set.
    """
    dassl_defaults = {key: option.default for key, option in dassl_dataset_options().items()}
    settings = dassl_defaults | cfg.values
    changed = [key for key, default in dassl_defaults.items() if settings[key] != default]
    if changed and cfg.DATASET.NAME in BUILTIN_DATASETS:
        raise SemAlignError(
            f"{changed[0]} is for Dassl's own datasets, and {cfg.DATASET.NAME} would ignore it. Leave it out."
        )
    return read_any_dataset(cfg, with_dassl_keys(settings))


def dassl_dataset_options() -> dict[str, Option]:
    """Return the declarations of the DATASET keys that only Dassl's own datasets read."""
    options = {
        key: option
        for key, option in _dassl_options().items()
        if key.startswith("DATASET.") and key not in SHARED_OPTIONS
    }
    return with_fields(options, scope=READER_SCOPE, role=Role.TASK)


def _checkpoint(folder: Path, epoch: int | None) -> Path:
    """Return the checkpoint that one of Dassl's own trainers wrote for this epoch, or for None its latest."""
    if epoch is None:
        suffixes = (file.name.rpartition("-")[2] for file in folder.glob("model.pth.tar-*"))
        epoch = max((int(suffix) for suffix in suffixes if suffix.isdecimal()), default=None)
    if epoch is None:
        raise SemAlignError(f"{folder} has no checkpoint. Give the --output-dir of this trainer's run as --model-dir.")
    return folder / f"model.pth.tar-{epoch}"


def _dassl_options() -> dict[str, Option]:
    """Declare every key of Dassl's config, with SemAlign's default where it has one, but none of its restrictions."""
    options = {}
    for key, dassl_default in flatten(get_cfg_default()).items():
        default = SHARED_OPTIONS[key].default if key in SHARED_OPTIONS else dassl_default
        if isinstance(default, list):
            default = tuple(default)
        item = type(default[0]) if isinstance(default, tuple) and default else _EMPTY_LIST_ITEM_TYPES.get(key, str)
        options[key] = Option(default, "a key of Dassl's config", item=item)
    return options
