"""What the commands share: Dassl's flags, and how a command ends."""

import argparse
import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from semalign.config.config import Settings
from semalign.config.files import parse_key_value_pairs, read_dataset_settings, read_settings
from semalign.errors import SemAlignError
from semalign.utils.allocator import allow_tuning
from semalign.utils.log import capture_log

STOPS_WITH_STDIN = "SEMALIGN_STOPS_WITH_STDIN"  # set for a sweep's runs

_FLAG_KEYS = {
    "root": "DATASET.ROOT",
    "output_dir": "OUTPUT_DIR",
    "resume": "RESUME",
    "seed": "SEED",
    "source_domains": "DATASET.SOURCE_DOMAINS",
    "target_domains": "DATASET.TARGET_DOMAINS",
    "transforms": "INPUT.TRANSFORMS",
    "trainer": "TRAINER.NAME",
    "backbone": "MODEL.BACKBONE.NAME",
    "head": "MODEL.HEAD.NAME",
}


class Parser(argparse.ArgumentParser):
    def __init__(self, description: str | None) -> None:
        super().__init__(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"Error: {message}. See --help.\n")

    def parse_with_pairs(self, argv: Sequence[str] | None) -> tuple[argparse.Namespace, Settings]:
        """Flags, and the `KEY VALUE` pairs after them, which argparse would feed to a flag that takes a list."""
        self.epilog = "KEY VALUE pairs at the end set any config key; docs/config.md lists them."
        words = list(sys.argv[1:] if argv is None else argv)
        start = next(
            (
                i
                for i, word in enumerate(words)
                if _is_key(word) and not (i and words[i - 1].startswith("--") and self._needs_value(words[i - 1]))
            ),
            len(words),
        )
        args, rest = self.parse_known_args(words[:start])
        return args, parse_key_value_pairs(rest + words[start:])

    def _needs_value(self, flag: str) -> bool:
        action = self._option_string_actions.get(flag)
        return action is not None and action.nargs != 0


def _is_key(word: str) -> bool:
    section, dot, _ = word.partition(".")
    return word in ("SEED", "OUTPUT_DIR", "RESUME", "USE_CUDA", "VERBOSE", "LABEL") or bool(dot and section.isupper())


def add_data_flags(parser: Parser) -> None:
    parser.add_argument("--root", help="folder of the datasets, or of your own images")
    parser.add_argument("--dataset-config-file", help="such as configs/datasets/ssdg_pacs.yaml")
    parser.add_argument("--config-file", help="settings to layer over the paper's")
    parser.add_argument(
        "--trainer",
        help="SemAlign (default), a baseline of docs/baselines.md such as FixMatch, FILE.py:Name or dassl:NAME",
    )
    parser.add_argument("--source-domains", nargs="+", help="default: all but the target")
    parser.add_argument("--target-domains", nargs="+", help="the unseen domain to test on")
    parser.add_argument("--seed", type=int, help="default: 1")


def add_review_flags(parser: Parser, table: str) -> None:
    parser.add_argument("run", type=Path, help="the --output-dir of a fit")
    parser.add_argument("--output", type=Path, help=f"the table, with its page beside it; default: RUN/{table}")
    parser.add_argument("--root", default="", help="where the images are now, if they have moved")


def add_engine_flag(parser: Parser) -> None:
    parser.add_argument(
        "--engine", choices=["auto", "dassl", "builtin"], default="auto", help="auto: Dassl, if it imports"
    )


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"needs a whole number from 1, not '{text}'")
    return int(text)


def config_layers(args: argparse.Namespace, pairs: Settings, *, builds_network: bool = True) -> list[Settings]:
    """In Dassl's order: the dataset's file, the trainer's file, the flags, the pairs."""
    readers = (read_settings if builds_network else read_dataset_settings, read_settings)
    files = [
        read(name) for read, name in zip(readers, (args.dataset_config_file, args.config_file), strict=True) if name
    ]
    flags = {key: value for flag, key in _FLAG_KEYS.items() if (value := getattr(args, flag, None)) not in (None, "")}
    return [*files, flags, pairs]


def _terminate(number: int, _: object) -> None:
    raise KeyboardInterrupt(number)


def _stop_with_the_parent() -> None:
    os.read(0, 1)  # returns once the parent's end has closed, however it died
    os.kill(os.getpid(), signal.SIGTERM)


def run_command(main: Callable[[], object]) -> None:
    """Run a command so that a refusal, Ctrl-C or SIGTERM ends in a line or two, not a traceback."""
    signal.signal(signal.SIGTERM, _terminate)
    if os.environ.pop(STOPS_WITH_STDIN, "") and os.name == "posix":  # on Windows, that read can block imports
        threading.Thread(target=_stop_with_the_parent, daemon=True).start()
    sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    warnings.filterwarnings("ignore", message="Image size .* exceeds limit")  # we have a limit of our own
    logging.getLogger("semalign").propagate = False  # a library that configures the root logger must not silence us
    allow_tuning()
    try:
        with capture_log():
            main()
    except SemAlignError as error:
        sys.exit(f"Error: {error}")
    except BrokenPipeError:  # as under `| head`
        os._exit(1)
    except OSError as error:
        sys.exit(f"Error: {error}. Clear the cause, then run the same command again.")
    except KeyboardInterrupt as stop:
        print("Stopped. Run the same command again to carry on.", file=sys.stderr)
        sys.exit(128 + (stop.args[0] if stop.args else signal.SIGINT))
