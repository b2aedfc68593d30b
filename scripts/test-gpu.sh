#!/usr/bin/env bash
# Runs every GPU test: most in parallel, and then those marked `whole_card` in one process. Arguments go to pytest.
# It installs nothing: PYTHON names an interpreter that already has the packages.
set -uo pipefail
trap 'exit 130' INT
cd "$(dirname "$0")/.."

python=${PYTHON:-python3}
export PYTHONPATH=$PWD:$PWD/kernels${PYTHONPATH:+:$PYTHONPATH}
export OMP_NUM_THREADS=1 # torch's threads crawl when they must share cores
export TRITON_CACHE_MANAGER=tests.kernels.shared_cache:SharedCache

# Each worker has a CUDA context and pools of its own, so their number is bounded.
workers=$("$python" -c 'import os; print(min(len(os.sched_getaffinity(0)), 16))') || exit
pytest=("$python" -m pytest -q -p no:benchmark -p tests.gpu_run --durations 25)

"${pytest[@]}" -m 'gpu and not whole_card' -n "$workers" --dist worksteal "$@"
parallel=$?
[ $parallel != 4 ] || exit 4 # a usage error, such as no GPU
"${pytest[@]}" -m whole_card "$@" -n 0
alone=$?

echo "The GPU tests took $SECONDS s. pytest's status: $parallel in parallel, $alone alone."
# Status 5 says that the arguments selected no test in that part.
[[ $parallel$alone =~ ^(00|05|50)$ ]]
