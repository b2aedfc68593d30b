import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(("capability", "shared_memory_kib"), [(90, 227), (80, 99)])  # 99: the smaller Ampere cards
def test_every_kernel_compiles_and_fits(capability, shared_memory_kib):
    env = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "tests.kernels.compile_for", str(capability)]
    shared = json.loads(subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout)
    sources = "".join(path.read_text() for path in (ROOT / "kernels/monoserve_kernels").glob("*.py"))
    launched = set(re.findall(r" launch\(\s*(_\w+),", sources))
    assert set(shared) == launched - ({"_matmul"} if capability < 90 else set())
    assert max(shared.values()) <= shared_memory_kib * 1024, shared
