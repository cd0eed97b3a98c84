"""Train a method and print its accuracy on the unseen domain. The same command resumes a broken run."""

import argparse
import sys
from collections.abc import Sequence

from semalign.cli import Parser, add_data_flags, add_engine_flag, config_layers, run_command
from semalign.config.config import Settings
from semalign.config.keys import FIT
from semalign.config.merging import last_given
from semalign.errors import SemAlignError
from semalign.tools._plugin import plugin_for, required_plugin

COMMAND = (sys.executable, "-m", "semalign.tools", "train")


def parse(argv: Sequence[str] | None) -> tuple[argparse.Namespace, Settings]:
    parser = Parser(__doc__)
    add_data_flags(parser)
    parser.add_argument("--output-dir", help="the run folder")
    parser.add_argument("--resume", help="another run folder to carry on from")
    parser.add_argument("--transforms", nargs="+", help="the weak view")
    parser.add_argument("--backbone", help="a timm name, or a Hugging Face id or folder; default: resnet18")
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


def train(args: argparse.Namespace, layers: list[Settings]) -> None:
    from semalign.setup.resolve import run_config
    from semalign.training.trainer import train_builtin  # torch is slow to import; --help should not wait

    if plugin := plugin_for(args.engine):
        plugin.train_method(layers, only_build=args.no_train)
    else:
        train_builtin(run_config(*layers), only_build=args.no_train)


def fit(args: argparse.Namespace, layers: list[Settings]) -> None:
    from semalign.fitting.config import fit_config
    from semalign.fitting.fit import run_fit  # likewise

    if args.no_train:
        fit_config(*layers)
    else:
        run_fit(layers)


def evaluate(args: argparse.Namespace, layers: list[Settings]) -> None:
    from semalign.evaluation.stored_model import eval_only  # likewise

    folder = model_dir(args, layers)
    if plugin := plugin_for(args.engine):
        eval_only(folder, args.load_epoch, layers, plugin.read_under_dassl, plugin.dassl_dataset_options())
    else:
        eval_only(folder, args.load_epoch, layers)


def run_dassls_own(name: str, args: argparse.Namespace, layers: list[Settings]) -> None:
    if args.engine == "builtin":
        raise SemAlignError(f"dassl:{name} runs only under Dassl. Leave out --engine builtin.")
    folder = model_dir(args, layers) if args.eval_only else None
    required_plugin().run_dassl_trainer(name, layers, model_dir=folder, epoch=args.load_epoch, only_build=args.no_train)


def model_dir(args: argparse.Namespace, layers: list[Settings]) -> str:
    return args.model_dir or last_given(layers, "OUTPUT_DIR")


def main(argv: Sequence[str] | None = None) -> None:
    args, pairs = parse(argv)
    layers = config_layers(args, pairs)
    trainer = last_given(layers, "TRAINER.NAME")
    if trainer.startswith("dassl:"):
        run_dassls_own(trainer.removeprefix("dassl:"), args, layers)
    elif args.eval_only:
        evaluate(args, config_layers(args, pairs, builds_network=False))
    elif trainer == FIT:
        fit(args, config_layers(args, pairs, builds_network=False))
    else:
        train(args, layers)


if __name__ == "__main__":
    run_command(main)
