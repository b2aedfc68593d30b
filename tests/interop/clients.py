"""Other people's programs, from the environment that `make interop` builds for them."""

import os
import subprocess
from pathlib import Path

BIN = Path(__file__).parents[2] / ".venv-interop/bin"
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def run(program, *arguments, given="", cwd=None, **variables):
    command, environment = [BIN / program, *arguments], os.environ | OFFLINE | variables
    done = subprocess.run(command, input=given, text=True, capture_output=True, cwd=cwd, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_alone(home, program, *arguments, **variables):
    """Runs a program in `home`, with none of the keys, proxies and settings of whoever runs the tests."""
    environment = {"HOME": home, "TMPDIR": home, "PATH": os.environ["PATH"]} | variables
    command = [BIN / program, *arguments]
    done = subprocess.run(command, input="", text=True, capture_output=True, cwd=home, env=environment, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
