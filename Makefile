PYTHON ?= python3
TORCH := 2.13.0
BIN := .venv/bin

.PHONY: install quickstart test lint vllm-cpu

install: .venv/.installed

# It saves no checkpoint: with the snapshots that go with them, they would take 10 GB.
quickstart: install
	$(BIN)/lit-rlhf fit --config configs/sentiment_ppo.yaml --config callbacks/recommended.yaml \
		--trainer.max_steps 20 --trainer.enable_checkpointing false

test: install
	$(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile

vllm-cpu: install
	bash scripts/install_vllm_cpu.sh $(BIN)/python

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/.installed: pyproject.toml scripts/install_torch.sh
	$(PYTHON) -m venv .venv
	sh scripts/install_torch.sh $(BIN)/python $(TORCH)
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
