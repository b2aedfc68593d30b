import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton

ROOT = Path(__file__).parents[2]


def run_for_absent_gpu(script, capability, **variables):
    env = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path), **variables}
    command = [sys.executable, "-m", f"tests.kernels.{script}", str(capability)]
    return json.loads(subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.parametrize(("capability", "shared_memory_kib"), [(90, 227), (89, 99), (80, 99)])  # 99: the smaller ones
def test_every_kernel_compiles_and_fits(capability, shared_memory_kib):
    shared = run_for_absent_gpu("compile_for", capability, DISABLE_PTXAS_OPT="1")  # it changes no verdict
    sources = "".join(path.read_text() for path in (ROOT / "kernels/monoserve_kernels").rglob("*.py"))
    launched = set(re.findall(r" launch\(\s*(_\w+),", sources))
    for_fp8 = {"_matmul", "_quantize"}
    assert (
        set(shared)
        >= {90: launched - {"_packed_plain"}, 89: for_fp8, 80: launched - for_fp8 - {"_attend_wide", "_packed_hopper"}}[
            capability
        ]
    )
    assert max(shared.values()) <= shared_memory_kib * 1024, shared


def test_repeated_launches_equal_tritons_own():
    assert run_for_absent_gpu("repeat_launches", 90, DISABLE_PTXAS_OPT="1") == {"launches": 36, "different": 0}


@pytest.mark.skipif(torch.cuda.is_available() or not shutil.which("gcc"), reason="it builds a stand-in for libcuda")
def test_kernels_compile_undisturbed_and_keep_their_own_launchers(tmp_path):
    header = (Path(triton.__file__).parent / "backends/nvidia/include/cuda.h").read_text()
    source = "".join(f"int {name}() {{ return 0; }}" for name in set(re.findall(r"\bcu[A-Z]\w+", header)))
    subprocess.run(["gcc", "-shared", "-xc", "-o", tmp_path / "libcuda.so.1", "-"], input=source.encode(), check=True)
    (tmp_path / "libcuda.so").symlink_to("libcuda.so.1")
    places = dict.fromkeys(["TRITON_LIBCUDA_PATH", "LD_LIBRARY_PATH", "TRITON_CACHE_DIR"], str(tmp_path))
    assert run_for_absent_gpu("load_launchers", 90, **places) == {"wrong": 0, "interrupted": 0}
