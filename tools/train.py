"""Train a method and print its accuracy on the unseen domain. The same command resumes a broken run."""

import argparse
import importlib
from collections.abc import Sequence
from types import ModuleType

from semalign.cli import Parser, add_data_flags, add_engine_flag, config_layers, run_command
from semalign.config.tree import Settings
from semalign.errors import SemAlignError, first_line
from semalign.log import logger


def parse(argv: Sequence[str] | None) -> tuple[argparse.Namespace, Settings]:
    parser = Parser(__doc__)
    add_data_flags(parser)
    parser.add_argument("--output-dir", help="the run folder")
    parser.add_argument("--resume", help="another run folder to carry on from")
    parser.add_argument("--transforms", nargs="+", help="the weak view")
    parser.add_argument("--backbone", help="any timm model; default: resnet18")
    parser.add_argument("--head", help="for Dassl's own trainers")
    add_engine_flag(parser)
    parser.add_argument("--eval-only", action="store_true", help="evaluate a stored model")
    parser.add_argument("--model-dir", help="the run to evaluate; default: --output-dir")
    parser.add_argument("--load-epoch", type=int, help="the epoch to evaluate; default: the latest")
    parser.add_argument("--no-train", action="store_true", help="build and check everything, then stop")
    args, pairs = parser.parse_with_pairs(argv)
    if not args.eval_only and (args.model_dir or args.load_epoch is not None):
        raise SemAlignError("--model-dir and --load-epoch go with --eval-only. To train on, use --resume.")
    if args.eval_only and (args.resume or pairs.get("RESUME")):
        raise SemAlignError("--resume is for training. Name the run to evaluate with --model-dir.")
    return args, pairs


def import_plugin(engine: str) -> ModuleType | None:
    if engine == "builtin":
        return None
    try:
        importlib.import_module("dassl.engine")
    except ImportError as error:
        if engine == "dassl":
            raise SemAlignError(
                f"Dassl does not import: {first_line(error)}. See docs/dassl.md, or use --engine builtin."
            ) from None
        if error.name != "dassl":
            logger.warning(
                f"Dassl is there but does not import: {first_line(error)}. Install semalign's extra [dassl]."
            )
        return None
    return importlib.import_module("semalign.trainers.launch")


def main(argv: Sequence[str] | None = None) -> None:
    args, pairs = parse(argv)
    layers = config_layers(args, pairs)
    from semalign.config.layers import last_given  # torch is slow to import; --help should not wait
    from semalign.engine import builtin
    from semalign.engine.configure import run_config
    from semalign.engine.eval_only import evaluate

    trainer = last_given(layers, "TRAINER.NAME")
    is_dassls = trainer.startswith("dassl:")
    if is_dassls and args.engine == "builtin":
        raise SemAlignError(f"{trainer} runs only under Dassl. Leave out --engine builtin.")
    plugin = import_plugin("dassl" if is_dassls else args.engine)
    model_dir = (args.model_dir or last_given(layers, "OUTPUT_DIR")) if args.eval_only else None
    if plugin and is_dassls:
        name = trainer.removeprefix("dassl:")
        plugin.run_dassls_own(name, layers, model_dir=model_dir, epoch=args.load_epoch, only_build=args.no_train)
    elif model_dir:
        *files, flags, pairs = layers
        hosted = {"read": plugin.read_under_dassl, "more_options": plugin.dassls_dataset_options()} if plugin else {}
        evaluate(model_dir, args.load_epoch, files, flags | pairs, **hosted)
    elif plugin:
        plugin.train_ours(layers, only_build=args.no_train)
    else:
        builtin.train(run_config(*layers), only_build=args.no_train)


if __name__ == "__main__":
    run_command(main)
