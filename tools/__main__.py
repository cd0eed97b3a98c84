"""`semalign NAME ...` runs `tools/NAME.py ...`."""

import importlib
import pkgutil
import sys
from pathlib import Path

from semalign.cli import run_command
from semalign.errors import unknown_name


def dispatch() -> None:
    names = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)]) if module.name[0] != "_"]
    name = sys.argv.pop(1) if len(sys.argv) > 1 else "--help"
    if name in ("-h", "--help"):
        print(f"usage: semalign {{{','.join(names)}}} ...\nEach has a --help of its own.")
        return
    if name not in names:
        raise unknown_name("command", name, names)
    sys.argv[0] = f"semalign {name}"
    importlib.import_module(f"semalign.tools.{name}").main()


def main() -> None:
    run_command(dispatch)


if __name__ == "__main__":
    main()
