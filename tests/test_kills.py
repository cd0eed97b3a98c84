import subprocess
import sys
from pathlib import Path


def test_a_kill_at_random_in_a_save_and_in_a_cache_build():
    script = [sys.executable, Path(__file__).with_name("kills.py"), "--kills", "3"]
    ended = subprocess.run(script, capture_output=True, text=True)
    assert ended.stdout.endswith("{'same weights': 3}\n"), ended.stdout + ended.stderr
