PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Modules are compiled when first imported, which takes minutes less than compiling them all.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-long

demo: $(VENV)/.core
	$(BIN)/kernelwright optimize examples/conv_block.py --out out/demo --budget 30

# Inductor's C++ compiles sooner without vectors, and no test depends on its speed.
test: export TORCHINDUCTOR_VEC_ISA_OK = 0
test: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -n 2
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal

test-long: $(VENV)/.installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal --long -m long

$(VENV)/.core: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --editable .
	touch $@

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --editable ".[dev]"
	touch $@ $(VENV)/.core
