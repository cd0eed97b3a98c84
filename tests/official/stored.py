"""Reading the stored values, and writing them again from the official code."""

import json
import os
import re
from pathlib import Path

FOLDER = Path(__file__).parent / "values"


def stored(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def store_if_asked(name, official_values):
    """Write the values if SEMALIGN_STORE_OFFICIAL is 1. Only a test that ran the official code may call this."""
    if os.environ.get("SEMALIGN_STORE_OFFICIAL") == "1":
        text = json.dumps(official_values, indent=1, allow_nan=False)
        # Each innermost list goes on one line, which keeps the files short.
        text = re.sub(r"\[[^\[\]{}]*\]", lambda match: json.dumps(json.loads(match[0])), text)
        (FOLDER / f"{name}.json").write_text(text + "\n")
