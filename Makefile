PYTHON ?= python3
VENV ?= .venv
PEER_VENV ?= .venv-peer
RECTOOLS_VENV ?= .venv-rectools
PRESET ?= hybrid
# Set where an NVIDIA GPU answers. `make install GPU=` or `GPU=1` decides by hand.
GPU ?= $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo 1)

BIN := $(VENV)/bin
TORCH := $(if $(GPU),'torch==2.14.*',torch==2.13.0)
TORCHREC := $(if $(GPU),'torchrec==1.9.*' 'fbgemm-gpu==1.9.*','torchrec==1.8.*' ./scripts/cpu-fbgemm)

.PHONY: install demo test lint format peer peer-rectools benchmark test-gpu benchmark-gpu

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml setup.py
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH) $(TORCHREC) --editable '.[dev]'
	touch $@

demo: install
	rm -rf demo
	$(BIN)/recsys generate demo/log
	$(BIN)/recsys prepare demo/log/events.parquet --items demo/log/items.parquet \
		--users demo/log/users.parquet --out demo/dataset
	$(BIN)/recsys train $(PRESET) --data demo/dataset --out demo/run
	$(BIN)/recsys evaluate demo/run
	$(BIN)/recsys export demo/run --out demo/bundle
	$(BIN)/python scripts/demo_requests.py demo/log > demo/requests.jsonl
	$(BIN)/recsys score demo/bundle demo/requests.jsonl

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# FuxiCTR, for the benchmarks only, in an environment of its own.
peer: $(PEER_VENV)/.installed

$(PEER_VENV)/.installed:
	$(PYTHON) -m venv $(PEER_VENV)
	$(PEER_VENV)/bin/pip install --quiet $(TORCH) fuxictr==2.3.10
	touch $@

# RecTools needs NumPy 1, and so another.
peer-rectools: $(RECTOOLS_VENV)/.installed

$(RECTOOLS_VENV)/.installed:
	$(PYTHON) -m venv $(RECTOOLS_VENV)
	$(RECTOOLS_VENV)/bin/pip install --quiet $(TORCH) 'rectools[torch]==0.19.0' pyarrow==20.0.0
	touch $@

# ARGS are sections and options. BEAUTY, the folder of that log, adds the comparison with RecTools.
benchmark: install peer $(if $(BEAUTY),peer-rectools)
	$(BIN)/python -m benchmarks $(ARGS) --fuxictr $(PEER_VENV)/bin/python \
		$(if $(BEAUTY),--beauty $(BEAUTY) --rectools $(RECTOOLS_VENV)/bin/python)

# Without a GPU, these two run the GPU's code on the CPU.
test-gpu: install
	$(BIN)/pytest tests/gpu

benchmark-gpu: install peer
	$(BIN)/python -m benchmarks.gpu --peer $(PEER_VENV)/bin/python
