"""Show the images, labels and prompts that `train` or `fit` would see.

Put `check` before a command, with all its flags. With no command named, it shows a new run of `train`.

    semalign check images
    semalign check fit images --table labels.csv --classes cat dog
    semalign check train data --dataset pacs --target-domains photo

It prints the counts of each domain and class, the prompts, the duplicates and the files that cannot be read. It loads
no weights and writes no run; `semalign train --no-train` also builds the network and the batches. To check a folder
that is itself named `train` or `fit`, write ./train.

`semalign train --help` and `semalign fit --help` list the flags.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

from semalign.cli import arguments_from_flags, run_command
from semalign.config.dassl_keys import DASSL_BENCHMARK_NAMES
from semalign.config.keys import FIT
from semalign.config.merging import last_given
from semalign.errors import SemAlignError
from semalign.tools import fit, train
from semalign.tools._plugin import plugin_for


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command."""
    words = list(sys.argv[1:] if argv is None else argv)
    if not words or "-h" in words or "--help" in words:
        print(f"usage: semalign check [train | fit] ROOT ...\n\n{__doc__}", end="")
        return
    named = words.pop(0) if words[0] in ("train", "fit") else ""
    args, pairs = fit.parse(words, needs_output_dir=False) if named == "fit" else train.parse(words)
    if getattr(args, "eval_only", False):
        raise SemAlignError("`check` cannot show --eval-only, which changes nothing. Run that command itself.")
    if named and Path(named).is_dir() and not (args.positional_root or args.root or args.output_dir or pairs):
        raise SemAlignError(f"'{named}' is read as the command to check. For the folder of that name, write ./{named}.")
    if named != "train" and not args.output_dir:  # Only `train` has a default output folder, where a run may be stored.
        pairs = {"OUTPUT_DIR": ""} | pairs
    arguments = arguments_from_flags(args, pairs)
    from semalign.check import check_fit, check_training  # torch is slow to import, and --help should not wait for it.
    from semalign.data.registry import BUILTIN_DATASETS

    if named == "fit" or arguments.trainer_name == FIT:
        check_fit(arguments.fit_layers(getattr(args, "distill", None)))
        return
    layers = arguments.train_layers()
    is_builtin = last_given(layers, "DATASET.NAME") in (*BUILTIN_DATASETS, *DASSL_BENCHMARK_NAMES)
    if plugin := None if is_builtin else plugin_for(args.engine):
        check_training(layers, plugin.read_under_dassl, plugin.dassl_dataset_options())
    else:
        check_training(layers)


if __name__ == "__main__":
    run_command(main)
