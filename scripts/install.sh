#!/usr/bin/env bash
# For the Makefile: install.sh serve|test puts the checkout into .venv, and install.sh interop other people's clients
# into .venv-interop.
set -euo pipefail

venv=.venv
[ "$1" != interop ] || venv=.venv-interop
if [ ! -x $venv/bin/pip ]; then
    "${PYTHON:-python3}" -c 'import sys; sys.version_info >= (3, 11) or sys.exit("monoserve needs Python 3.11 or later; try make PYTHON=python3.12")'
    "${PYTHON:-python3}" -m venv $venv
fi
pip=$venv/bin/pip
has() { $venv/bin/python -c "import importlib.util, sys; sys.exit(not importlib.util.find_spec('$1'))"; }

# On Linux, plain `torch` is a CUDA build of several GB. Without a GPU, prefer a +cpu build if pip can see one.
if ! has torch && [ "$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1; then
    index=(${TORCH_INDEX:+--extra-index-url "$TORCH_INDEX"})
    # The newest below pyproject.toml's bound. pip would replace a later one, with a CUDA build.
    bound=$(sed -nE 's/^ *"torch>=[0-9.]+,<([0-9.]+)".*/\1/p' pyproject.toml)
    builds=$($pip index versions torch "${index[@]}" 2>/dev/null | grep -oE '[0-9.]+\+cpu' || true)
    version=$(printf '%s\n' $builds "$bound" | sort -V | sed "/^$bound\$/,\$d" | tail -n 1)
    if [ -n "$version" ]; then
        $pip install "${index[@]}" "torch==$version"
    else
        echo "pip sees no CPU build of torch, so the CUDA build (several GB) comes instead. To avoid that, press Ctrl-C" >&2
        echo "and add TORCH_INDEX=URL to the make command, with the CPU index from PyTorch's installation page." >&2
    fi
fi

if [ "$1" = test ]; then
    $pip install -e '.[test]'
    # Tests read the real chat templates in this wheel, and never import it.
    $pip install --no-deps trl==1.21.0
    # A CUDA build of torch has brought its own Triton. Otherwise the kernel tests need one.
    has triton || $pip install 'triton==3.6.*'
elif [ "$1" = interop ]; then
    $pip install -r tests/interop/requirements.txt -e .  # TRL imports monoserve
    $pip install --no-deps speculators==0.9.0 hs-connectors==0.9.0
    $pip install --no-deps autoawq==0.2.7.post3 auto-round==0.16.1 nvidia-modelopt==0.49.0
    # With a prefix, "global" puts these programs into the environment's own bin.
    npm install --global --prefix $venv --no-fund @openai/codex@0.177.4 @anthropic-ai/claude-code@2.1.358
else
    $pip install -e .
fi
