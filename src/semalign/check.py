"""`semalign check`: print the data that `train` or `fit` would see, and refuse what that command would refuse of it.

It resolves the settings and reads the dataset through the same functions as those commands, but loads no weights.
"""

from collections.abc import Mapping, Sequence

from semalign.arguments import training_data_config
from semalign.config.config import Config, Settings
from semalign.config.merging import last_given
from semalign.config.option import AUTO, Option
from semalign.data.check import COUNTS_HEADER, count_images, find_decode_problems, list_duplicates
from semalign.data.dataset import Dataset
from semalign.data.loading.cache import training_value_range
from semalign.data.registry import Reader, read_dataset
from semalign.data.request import DataRequest
from semalign.errors import SemAlignError, count_of
from semalign.fitting.config import earlier_fit, fit_config
from semalign.fitting.fit import check_can_fit, classes_without_labels
from semalign.fitting.storage import refuse_another_experiment, refuse_losing_data
from semalign.fitting.zero_shot import zero_shot_prompts
from semalign.methods import find_method
from semalign.models.prompts import format_prompts
from semalign.runs import resuming
from semalign.runs.run import Run
from semalign.setup.defaults import choose_sampler
from semalign.setup.resolve import log_stored_choices, run_config
from semalign.training.trainer import check_settings
from semalign.utils.tables import format_table


def check_training(
    layers: Sequence[Settings], read: Reader = read_dataset, more_options: Mapping[str, Option] | None = None
) -> None:
    """Print what `semalign train` would see with these layers of settings.

    `read` and `more_options` are for a dataset from Dassl's registry, which the plugin reads.
    """
    if last_given(layers, "TRAINER.NAME").startswith("dassl:"):
        cfg = training_data_config(*layers)
        dataset = read(cfg)
        _print_counts(dataset)
        _print_files(cfg, dataset)
        return
    cfg = run_config(*layers, more_options=more_options)
    check_settings(cfg)
    dataset, method = read(cfg), find_method(cfg.TRAINER.NAME)
    _check_output_dir(cfg, dataset)
    if cfg.RESUME:
        resuming.check_settings(Run(cfg.RESUME, [cfg.values]), cfg)
    if run := Run.resumed_by([cfg.values]):
        dataset = resuming.restore_dataset(run, dataset, DataRequest.from_config(cfg))
    _print_counts(dataset)
    if not run:
        choose_sampler(cfg, dataset, method.__name__, needs_domains=method.needs_domains)
    _print_section(method.check_notes(method.settings_in(cfg.node), dataset.class_names))
    _print_files(cfg, dataset)


def check_fit(layers: Sequence[Settings]) -> None:
    """Print what `semalign fit` would see with these layers of settings."""
    cfg = fit_config(*layers)
    if run := earlier_fit(layers):
        refuse_another_experiment(run, cfg)
        log_stored_choices(cfg, run)
    dataset = read_dataset(cfg)
    _check_output_dir(cfg, dataset)
    _print_counts(dataset)
    if run:
        refuse_losing_data(run, dataset)
    check_can_fit(dataset)
    prompts = zero_shot_prompts(cfg, dataset.class_names, classes_without_labels(dataset))
    _print_section(format_prompts(prompts, cfg.MODEL.BACKBONE.NAME) if prompts else "Prompts: none.")
    _print_files(cfg, dataset)


def _check_output_dir(cfg: Config, dataset: Dataset) -> None:
    if cfg.OUTPUT_DIR:
        output = Run(cfg.OUTPUT_DIR)
        output.refuse_foreign_files()
        output.refuse_hiding_images(dataset)


def _print_counts(dataset: Dataset) -> None:
    _print_section(format_table(COUNTS_HEADER, count_images(dataset)))


def _print_files(cfg: Config, dataset: Dataset) -> None:
    """Decode every image, list the files that need attention, and end with a verdict."""
    value_range = cfg.INPUT.VALUE_RANGE
    if value_range == AUTO:
        value_range = training_value_range(dataset, use_cache=bool(cfg.DATASET.CACHE))
    problems = find_decode_problems(dataset, value_range, cfg.DATALOADER.NUM_WORKERS)
    lists: dict[tuple[str, ...], Sequence[Sequence[str]]] = {
        ("Duplicate", "What happens to it"): list_duplicates(dataset),
        ("Skipped, because it is not an image",): [(path,) for path in dataset.non_images],
        ("Pixel values far out of range", "Details"): sorted(problems.out_of_range.items()),
        ("Unreadable", "Why"): sorted(problems.unreadable.items()),
    }
    for header, rows in lists.items():
        if rows:
            _print_section(format_table(header, rows))
    if problems.unreadable and not cfg.DATASET.SKIP_UNREADABLE:
        raise SemAlignError(
            f"{count_of(len(problems.unreadable), 'image')} cannot be read. Repair or remove those listed above, "
            "or add DATASET.SKIP_UNREADABLE True."
        )
    verdict = (
        "The data is ready. The files above are handled as listed." if any(lists.values()) else "No problems found."
    )
    if not dataset.test and len(dataset.sources) > 1:
        verdict += " To look for duplicates between domains, name --target-domains."
    print(verdict)


def _print_section(text: str) -> None:
    print(text, end="\n\n", flush=True)
