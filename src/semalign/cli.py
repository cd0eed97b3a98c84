"""What the commands in tools/ share: their parser, their common flags, and how they report an error."""

import argparse
import dataclasses
import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from semalign.config.config import Settings
from semalign.config.files import parse_key_value_pairs
from semalign.errors import SemAlignError
from semalign.utils.allocator import allow_tuning
from semalign.utils.log import capture_log

if TYPE_CHECKING:
    from semalign.arguments import Arguments

STOPS_WITH_STDIN = "SEMALIGN_STOPS_WITH_STDIN"  # A sweep sets this variable, so that its runs end when it does.

_KEYS_WITHOUT_A_DOT = ("SEED", "OUTPUT_DIR", "RESUME", "USE_CUDA", "VERBOSE", "VERSION", "LABEL")


class _Store(argparse.Action):
    """argparse's default action, except that it refuses a second list or file, which would silently drop the first."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, value: Any, flag: str | None = None
    ) -> None:
        earlier = getattr(namespace, self.dest)
        if flag and earlier is not self.default and earlier != value:
            if self.nargs == "+":
                parser.error(f"{flag} is given twice. Give it once, followed by all its values")
            if self.metavar == "FILE":
                parser.error(f"{flag} is given twice, but takes one file")
        setattr(namespace, self.dest, value)


class Parser(argparse.ArgumentParser):
    """An argument parser whose errors take one line, and which can read Dassl's trailing `KEY VALUE` pairs."""

    def __init__(self, description: str | None) -> None:
        super().__init__(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
        self.register("action", None, _Store)

    def error(self, message: str) -> NoReturn:
        """Print the message without the usage text, and exit with status 2."""
        self.exit(2, f"Error: {message}. See --help.\n")

    def parse_with_pairs(self, argv: Sequence[str] | None) -> tuple[argparse.Namespace, Settings]:
        """Return the flags, and the `KEY VALUE` pairs that follow them.

        The pairs are cut off first, because argparse would feed them to a flag that takes a list.
        """
        self.epilog = "KEY VALUE pairs at the end set any config key, as in OPTIM.MAX_EPOCH 5. See docs/config.md."
        words = list(sys.argv[1:] if argv is None else argv)
        start = next(
            (i for i, word in enumerate(words) if _is_key(word) and not (i and self._takes_a_value(words[i - 1]))),
            len(words),
        )
        args, rest = self.parse_known_args(words[:start])
        return args, parse_key_value_pairs(rest + words[start:])

    def _takes_a_value(self, word: str) -> bool:
        action = self._option_string_actions.get(word)
        return action is not None and action.nargs != 0


def _is_key(word: str) -> bool:
    """Return whether a word looks like a config key, and is not a folder with a name such as `PACS.v2`."""
    section, dot, _ = word.partition(".")
    looks_dotted = bool(dot and section.isupper())
    return word in _KEYS_WITHOUT_A_DOT or (looks_dotted and not os.path.isdir(word))  # noqa: PTH112 (never raises)


def add_data_flags(parser: Parser) -> None:
    """Add the flags with which `train`, `fit` and `check` name their images and labels."""
    parser.usage = "%(prog)s ROOT [flags] [KEY VALUE ...]"
    data = parser.add_argument_group("images and labels")
    data.add_argument(
        "positional_root",
        nargs="?",
        metavar="ROOT",
        help="the folder of your images, or the folder that a benchmark was downloaded to",
    )
    data.add_argument(
        "--dataset",
        metavar="NAME",
        help="pacs, officehome, digitsdg, minidomainnet, or a dataset's config file (default: folder, your own images)",
    )
    data.add_argument("--table", metavar="FILE", help="read paths, labels and domains from this CSV file or workbook")
    data.add_argument(
        "--labels",
        nargs="+",
        metavar="FILE",
        help="add the labels of these tables, such as those of `suggest` and `audit`, or of an earlier run folder",
    )
    data.add_argument(
        "--classes",
        nargs="+",
        metavar="NAME",
        help="the class names, a .txt file of them, or a YAML file of descriptions (default: those with labels)",
    )
    data.add_argument(
        "--labels-per-class",
        type=positive,
        metavar="N",
        help="keep N labels of each class in each source domain, and hide the rest (default: all; 10 on a benchmark)",
    )
    data.add_argument(
        "--source-domains", nargs="+", metavar="DOMAIN", help="the domains to train on (default: all but the target)"
    )
    data.add_argument("--target-domains", nargs="+", metavar="DOMAIN", help="the domains to leave out and test on")
    data.add_argument("--seed", type=int, help="seeds the choice of labels, and training (default: 1)")

    dassl = parser.add_argument_group("Dassl's flags")
    dassl.add_argument("--root", help="the same as ROOT")
    dassl.add_argument("--dataset-config-file", metavar="FILE", help="the same as --dataset FILE")
    dassl.add_argument("--config-file", metavar="FILE", help="a YAML file of config keys")


def arguments_from_flags(args: argparse.Namespace, pairs: Settings) -> "Arguments":
    """Collect what a parser with `add_data_flags` has read. This imports torch, so call it after parsing."""
    if args.positional_root and args.root:
        raise SemAlignError(
            f"Both '{args.positional_root}' and --root {args.root} name the images. Give one of them.\n"
            "If the first is meant as a config key, write it in capitals, as in OPTIM.LR."
        )
    if not (args.positional_root or args.root) and args.classes and os.path.isdir(args.classes[-1]):  # noqa: PTH112
        raise SemAlignError(
            f"'{args.classes[-1]}' is a folder, but it follows --classes and would be read as a class.\n"
            "Give ROOT, the folder of your images, straight after the command."
        )
    if args.dataset and args.dataset_config_file:
        raise SemAlignError("Both --dataset and --dataset-config-file name the dataset. Give one of them.")
    from semalign.arguments import Arguments

    flags: Settings = {field.name: getattr(args, field.name, None) for field in dataclasses.fields(Arguments)}
    flags.update(root=args.positional_root or args.root, settings=pairs)
    return Arguments(**flags)


def add_review_flags(parser: Parser, table: str) -> None:
    """Add the flags of `suggest` and `audit`. `table` is the default name of the table that the command writes."""
    parser.add_argument("run", type=Path, help="the --output-dir of a fit")
    parser.add_argument(
        "--output", type=Path, help=f"the CSV file to write; its page goes beside it (default: RUN/{table})"
    )
    parser.add_argument("--root", default="", help="the folder of the images, if they have moved since the fit")


def add_engine_flag(parser: Parser) -> None:
    """Add --engine, which chooses between Dassl's training loop and the built-in one."""
    parser.add_argument(
        "--engine",
        choices=["auto", "dassl", "builtin"],
        default="auto",
        help="the training loop; both give the same model (default: auto, which is Dassl's if it is installed)",
    )


def positive(text: str) -> int:
    """Parse a flag's value as a whole number of 1 or more."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"needs a whole number of 1 or more, not '{text}'")
    return int(text)


def run_command(main: Callable[[], object]) -> None:
    """Run a command's `main`, so that refused input, Ctrl-C or SIGTERM ends in a line or two and not a traceback."""
    signal.signal(signal.SIGTERM, _raise_interrupt)
    if os.environ.pop(STOPS_WITH_STDIN, "") and os.name == "posix":  # On Windows, that read can block imports.
        threading.Thread(target=_stop_with_the_parent, daemon=True).start()
    sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    warnings.filterwarnings("ignore", message="Image size .* exceeds limit")  # SemAlign has a limit of its own.
    logging.getLogger("semalign").propagate = False  # A library that configures the root logger must not silence it.
    allow_tuning()
    try:
        with capture_log():
            main()
    except SemAlignError as error:
        sys.exit(f"Error: {error}")
    except BrokenPipeError:  # The reader has gone, as `| head` does.
        os._exit(1)
    except OSError as error:
        sys.exit(f"Error: {error}. Fix that, then run the same command again.")
    except KeyboardInterrupt as stop:
        print("Stopped. Run the same command again to carry on.", file=sys.stderr)
        sys.exit(128 + (stop.args[0] if stop.args else signal.SIGINT))


def _raise_interrupt(number: int, _: object) -> None:
    raise KeyboardInterrupt(number)


def _stop_with_the_parent() -> None:
    os.read(0, 1)  # This returns when the parent's end of the pipe closes, however the parent died.
    os.kill(os.getpid(), signal.SIGTERM)
