"""Train a method and print its accuracy on the unseen domain. The same command resumes a broken run."""

import argparse
import importlib
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from semalign.cli import Parser, add_data_flags, add_engine_flag, config_layers, run_command
from semalign.config.tree import Settings
from semalign.engine.run_folder import RunFolder
from semalign.errors import SemAlignError, first_line
from semalign.log import logger, transcript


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
    from semalign.config.load import build_config, trainer_in  # torch is slow to import; --help should not wait
    from semalign.engine import builtin

    trainer = trainer_in(layers)
    is_dassls = trainer.startswith("dassl:")
    if is_dassls and args.engine == "builtin":
        raise SemAlignError(f"{trainer} runs only under Dassl. Leave out --engine builtin.")
    plugin = import_plugin("dassl" if is_dassls else args.engine)
    output_dir = next((layer["OUTPUT_DIR"] for layer in reversed(layers) if "OUTPUT_DIR" in layer), None)
    model_dir = (args.model_dir or output_dir or "output") if args.eval_only else None
    if plugin and is_dassls:
        name = trainer.removeprefix("dassl:")
        plugin.run_dassls_own(name, layers, model_dir=model_dir, epoch=args.load_epoch, only_build=args.no_train)
        return
    if model_dir:
        stored = RunFolder(model_dir).settings()
        layers.insert(0, {key: value for key, value in stored.items() if not key.startswith("TRAINER.")})
    cfg = plugin.config_under_dassl(layers) if plugin else build_config(*layers)
    if not model_dir:
        (plugin.train_ours if plugin else builtin.train)(cfg, only_build=args.no_train)
        return
    with transcript() as log:
        builtin.evaluate(cfg, Path(model_dir), args.load_epoch, *([plugin.read_any_dataset] if plugin else []))
        # Never into a run's own log, where it would pass for that run's accuracy.
        if output_dir and not (folder := RunFolder(output_dir)).record.exists():
            folder.path.mkdir(parents=True, exist_ok=True)
            log.flush_to(folder.log)


if __name__ == "__main__":
    run_command(main)
