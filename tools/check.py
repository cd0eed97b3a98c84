"""Show what training would see: counts, prompts, unreadable files, and images that a source shares with the target.

It takes the flags of `train`; without --dataset-config-file, --root is a folder of your own images.
"""

from collections.abc import Sequence

from yacs.config import CfgNode

from semalign import escaping
from semalign.cli import Parser, add_data_flags, config_layers, run_command
from semalign.data import audit
from semalign.data.readers import read_dataset
from semalign.errors import SemAlignError


def describe_prompts(cfg: CfgNode, class_names: Sequence[str]) -> str:
    from semalign.models.prompts import class_prompts
    from semalign.models.prototypes import reads_text

    options = cfg.TRAINER.get("SEMALIGN")
    if not reads_text(options):
        return "Prompts: none, as these settings use no text."
    if options.TEXT_ENCODER.endswith(".npy"):
        return f"Prompts: none. The rows of {options.TEXT_ENCODER} must be, in order: {class_names}"
    prompts = class_prompts(class_names, options.TEMPLATES, options.DESCRIPTIONS)
    rows = [("" if number else name, text) for name, texts in prompts.items() for number, text in enumerate(texts)]
    return escaping.table(["Class", f"Prompts for {options.TEXT_ENCODER}"], rows)


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    add_data_flags(parser)
    parser.set_defaults(dataset_config_file="configs/datasets/folder.yaml")
    args, pairs = parser.parse_with_pairs(argv)
    from semalign.config.load import build_config  # torch is slow to import; --help should not wait

    cfg = build_config(*config_layers(args, pairs))
    dataset = read_dataset(cfg)
    print(escaping.table(audit.COUNTS_HEADER, audit.counts(dataset)), end="\n\n")
    print(describe_prompts(cfg, dataset.class_names), end="\n\n", flush=True)
    faults = audit.find_faults(dataset, cfg.DATALOADER.NUM_WORKERS)
    if faults.unreadable:
        print(escaping.table(["Unreadable", "Why"], faults.unreadable.items()), end="\n\n")
    if faults.leaks:
        print(escaping.table(["Source image", "The same in the target"], faults.leaks), end="\n\n")
    if faults.leaks or (faults.unreadable and not cfg.DATASET.SKIP_UNREADABLE):
        raise SemAlignError(
            f"Unreadable images: {len(faults.unreadable)}. Source images that are in the target too: "
            f"{len(faults.leaks)}. Repair or remove those listed above."
        )
    print("No faults." if dataset.targets else "No faults. To look for copies between domains, name --target-domains.")


if __name__ == "__main__":
    run_command(main)
