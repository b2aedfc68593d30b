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
