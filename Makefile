MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin

.PHONY: serve test test-gpu lint interop image-test

serve: .venv/installed-serve
	exec $(BIN)/monoserve serve "$(MODEL)" $(ARGS)

test: .venv/installed-test
	$(BIN)/pytest -n auto --dist worksteal $(ARGS)

# With PYTHON set, that interpreter is used as it is, and nothing is installed.
test-gpu: $(if $(PYTHON),,.venv/installed-test)
	PYTHON=$(or $(PYTHON),$(BIN)/python) scripts/test-gpu.sh $(ARGS)

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

interop: .venv/installed-test .venv-interop/installed
	$(BIN)/pytest -m interop $(ARGS)

image-test:
	$(or $(PYTHON),python3) deploy/image_test.py

.venv-interop/installed: tests/interop/requirements.txt scripts/install.sh
	scripts/install.sh interop
	touch $@

.venv/installed-%: pyproject.toml scripts/install.sh
	scripts/install.sh $*
	touch $@
