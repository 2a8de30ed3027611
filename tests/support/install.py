"""Installs what a test needs when that test runs, so that other tests can do without it."""

import functools
import subprocess
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "scripts" / "install"


@functools.cache
def install(name):
    """Gives what the script prints."""
    done = subprocess.run([SCRIPT, name], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
