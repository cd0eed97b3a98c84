import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def test_a_kill_at_each_kind_of_moment():
    script = [sys.executable, Path(__file__).parents[1] / "kills.py", "--kills", "5"]
    ended = subprocess.run(script, capture_output=True, text=True)
    assert ended.stdout.endswith("{'same weights': 5}\n"), ended.stdout + ended.stderr
