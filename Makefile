PYTHON ?= python3
VENV ?= .venv
PIP = $(VENV)/bin/python -m pip install --quiet --constraint constraints.txt
PYTEST = $(VENV)/bin/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

# The tests start hundreds of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: search test test-system lint

search: $(VENV)/.installed
	$(VENV)/bin/nas search --baseline smollm2-135m --tokens 600B --runtime onnxruntime --quant int4 --context 2048 \
		--where "stock == true and loss_gap <= 0.5%" --trials 6 --compute 330s

test: $(VENV)/.installed-dev
	$(PYTEST) tests/integration tests/unit

test-system: $(VENV)/.installed-dev
	$(PYTEST) tests/system

lint: $(VENV)/.installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	@echo "Installing PyTorch, Ray and the rest; this takes a few minutes."
	$(PIP) --editable '.[onnx]'
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	@echo "Installing the test tools, and compiling llama.cpp; this takes a few minutes more."
	CMAKE_ARGS=-DLLAVA_BUILD=OFF $(PIP) --editable '.[dev]'
	touch $@
