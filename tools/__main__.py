"""The `semalign` program. `semalign NAME ...` runs `tools/NAME.py ...`."""

import ast
import importlib
import sys
from importlib.metadata import version
from pathlib import Path

from semalign.cli import run_command
from semalign.errors import unknown_name

COMMANDS = {
    "Make a model": ("demo", "check", "fit", "train"),
    "Improve the labels of a fit": ("suggest", "audit"),
    "Use a model": ("predict", "evaluate", "visualize", "export"),
    "Compare methods": ("download", "sweep", "report"),
    "Measure SemAlign itself": ("benchmark", "benchmark_fit"),
}


def overview() -> str:
    """Return the text of `semalign --help`, with the first line of each command's docstring."""
    lines = [
        "usage: semalign COMMAND ...",
        "",
        "Train an image classifier from a few labels, so that it works in a domain it has never seen.",
    ]
    for heading, names in COMMANDS.items():
        lines += ["", f"{heading}:", *(f"  {name:15}{_summary(name)}" for name in names)]
    lines += ["", "`semalign COMMAND --help` lists a command's flags. `semalign --version` prints the version."]
    return "\n".join(lines)


def _summary(name: str) -> str:
    source = Path(__file__).with_name(f"{name}.py").read_bytes()  # Importing every command would take seconds.
    return (ast.get_docstring(ast.parse(source)) or "").partition("\n")[0]


def dispatch() -> None:
    """Run the command that the first argument names."""
    names = [name for group in COMMANDS.values() for name in group]
    name = sys.argv.pop(1) if len(sys.argv) > 1 else "--help"
    if name in ("-h", "--help"):
        print(overview())
    elif name == "--version":
        print(f"semalign {version('semalign')}")
    elif name in names:
        sys.argv[0] = f"semalign {name}"
        importlib.import_module(f"semalign.tools.{name}").main()
    else:
        raise unknown_name("command", name, names)


def main() -> None:
    """Run the `semalign` program."""
    run_command(dispatch)


if __name__ == "__main__":
    main()
