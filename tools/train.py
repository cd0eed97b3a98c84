"""Train a whole network with SemAlign or a baseline, and test it.

    semalign train images --output-dir output/run
    semalign train data --dataset pacs --target-domains photo --output-dir output/photo

The same command resumes an interrupted run.
"""

import argparse
import sys
from collections.abc import Sequence

from semalign.cli import Parser, add_data_flags, add_engine_flag, arguments_from_flags, run_command
from semalign.config.config import Settings
from semalign.config.keys import FIT
from semalign.config.merging import last_given
from semalign.errors import SemAlignError
from semalign.tools._plugin import plugin_for, required_plugin

COMMAND = (sys.executable, "-m", "semalign.tools", "train")


def parse(argv: Sequence[str] | None) -> tuple[argparse.Namespace, Settings]:
    """Return the command's flags and its `KEY VALUE` pairs."""
    parser = Parser(__doc__)
    parser.add_argument("--output-dir", metavar="RUN", help="the folder for the model and its result (default: output)")
    add_data_flags(parser)

    training = parser.add_argument_group("training")
    training.add_argument(
        "--trainer",
        metavar="METHOD",
        help="a baseline such as FixMatch, your FILE.py:Name, or Dassl's own as dassl:NAME (default: SemAlign)",
    )
    training.add_argument("--backbone", help="a timm name, or a Hugging Face id or folder (default: resnet18)")
    training.add_argument("--transforms", nargs="+", metavar="NAME", help="the augmentations of the weak view")
    training.add_argument("--head", help="the head of one of Dassl's own trainers")
    training.add_argument("--resume", metavar="RUN", help="carry on from the checkpoint in another run folder")
    training.add_argument("--no-train", action="store_true", help="build and check everything, then stop")
    add_engine_flag(parser)

    scoring = parser.add_argument_group("scoring a stored model, with Dassl's output")
    scoring.add_argument("--eval-only", action="store_true", help="score a stored model, and train nothing")
    scoring.add_argument("--model-dir", metavar="RUN", help="the run to score (default: --output-dir)")
    scoring.add_argument("--load-epoch", type=int, metavar="N", help="the epoch to score (default: the latest)")

    args, pairs = parser.parse_with_pairs(argv)
    if not args.eval_only and (args.model_dir or args.load_epoch is not None):
        raise SemAlignError("--model-dir and --load-epoch need --eval-only. To carry on training, use --resume.")
    if args.eval_only and (args.resume or pairs.get("RESUME")):
        raise SemAlignError("--resume is for training. Name the run to evaluate with --model-dir.")
    return args, pairs


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command."""
    args, pairs = parse(argv)
    arguments = arguments_from_flags(args, pairs)
    trainer = arguments.trainer_name
    if trainer.startswith("dassl:"):
        _run_dassl_trainer(trainer.removeprefix("dassl:"), args, arguments.train_layers())
    elif args.eval_only:
        _evaluate(args, arguments.eval_layers())
    elif trainer == FIT:
        _fit(args, arguments.fit_layers())
    else:
        _train(args, arguments.train_layers())


# The functions below import the library when they are called, so that --help does not wait for torch.


def _train(args: argparse.Namespace, layers: list[Settings]) -> None:
    from semalign.setup.resolve import run_config
    from semalign.training.trainer import train_builtin

    if plugin := plugin_for(args.engine):
        plugin.train_method(layers, only_build=args.no_train)
    else:
        train_builtin(run_config(*layers), only_build=args.no_train)


def _fit(args: argparse.Namespace, layers: list[Settings]) -> None:
    from semalign.fitting.config import fit_config
    from semalign.fitting.fit import run_fit

    if args.no_train:
        fit_config(*layers)
    else:
        run_fit(layers)


def _evaluate(args: argparse.Namespace, layers: list[Settings]) -> None:
    from semalign.evaluation.stored_model import eval_only

    folder = _model_dir(args, layers)
    if plugin := plugin_for(args.engine):
        eval_only(folder, args.load_epoch, layers, plugin.read_under_dassl, plugin.dassl_dataset_options())
    else:
        eval_only(folder, args.load_epoch, layers)


def _run_dassl_trainer(name: str, args: argparse.Namespace, layers: list[Settings]) -> None:
    if args.engine == "builtin":
        raise SemAlignError(f"dassl:{name} runs only under Dassl. Leave out --engine builtin.")
    folder = _model_dir(args, layers) if args.eval_only else None
    required_plugin().run_dassl_trainer(name, layers, model_dir=folder, epoch=args.load_epoch, only_build=args.no_train)


def _model_dir(args: argparse.Namespace, layers: list[Settings]) -> str:
    return args.model_dir or last_given(layers, "OUTPUT_DIR")


if __name__ == "__main__":
    run_command(main)
