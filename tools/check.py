"""Show what training would see: counts, prompts, unreadable files, and copies.

It takes the flags of `train`; without --dataset-config-file, --root is a folder of your own images.
"""

from collections.abc import Sequence

from semalign.cli import Parser, add_data_flags, config_layers, run_command
from semalign.config.merging import check_for_ignored_settings
from semalign.config.option import AUTO
from semalign.data.check import COUNTS_HEADER, count_images, find_decode_problems, list_duplicates
from semalign.data.loading.cache import training_value_range
from semalign.data.registry import read_dataset
from semalign.errors import SemAlignError
from semalign.utils.tables import format_table


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    add_data_flags(parser)
    parser.set_defaults(dataset_config_file="configs/datasets/folder.yaml")
    args, pairs = parser.parse_with_pairs(argv)
    from semalign.methods import find_method
    from semalign.setup.resolve import build_config  # torch is slow to import; --help should not wait

    cfg = build_config(*config_layers(args, pairs))
    check_for_ignored_settings(cfg)
    dataset = read_dataset(cfg)
    print(format_table(COUNTS_HEADER, count_images(dataset)), end="\n\n")
    method = find_method(cfg.TRAINER.NAME)
    print(method.check_notes(method.settings_in(cfg.node), dataset.class_names), end="\n\n", flush=True)
    value_range = training_value_range(dataset) if cfg.INPUT.VALUE_RANGE == AUTO else cfg.INPUT.VALUE_RANGE
    problems = find_decode_problems(dataset, value_range, cfg.DATALOADER.NUM_WORKERS)
    unreadable = problems.unreadable
    lists: dict[tuple[str, ...], Sequence[Sequence[str]]] = {
        ("Copy", "In training"): list_duplicates(dataset),
        ("Passed over, as no image",): [(path,) for path in dataset.non_images],
        ("Far outside the range", "How"): sorted(problems.out_of_range.items()),
        ("Unreadable", "Why"): sorted(unreadable.items()),
    }
    for header, rows in lists.items():
        if rows:
            print(format_table(header, rows), end="\n\n")
    if unreadable and not cfg.DATASET.SKIP_UNREADABLE:
        raise SemAlignError(f"Unreadable images: {len(unreadable)}. Repair or remove those listed above.")
    verdict = "Training can start, and deals with the files above as listed." if any(lists.values()) else "No faults."
    print(verdict if dataset.test else f"{verdict} To look for copies between domains, name --target-domains.")


if __name__ == "__main__":
    run_command(main)
