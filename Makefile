# Every target installs what it needs into .venv. Choose the interpreter with PYTHON=python3.12.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
REFERENCE := .venv-reference
# A folder with gsm8k/train.jsonl and gsm8k/test.jsonl; docs/development.md says where to get them.
GSM8K = $(or $(REEF_DATA_DIR),$(error Set REEF_DATA_DIR: see docs/development.md))/gsm8k

.PHONY: demo test lint parity stress results gsm8k homework harness bench bench-serve install

demo: install  ## A pretrained model learns by GRPO. Run it again to resume.
	$(BIN)/reef-jax run --config=quickstart --workdir=runs/quickstart

test: $(VENV)/.dev
	$(BIN)/pytest -n 2 -m "not parity and not long"

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

parity: $(VENV)/.dev $(REFERENCE)/.installed  ## Log-probs against transformers and PEFT.
	REEF_REFERENCE_PYTHON=$(abspath $(REFERENCE))/bin/python $(BIN)/pytest -n 2 -m parity -rP --show-capture=stdout

stress: $(VENV)/.dev  ## 2,000 requests during training, and twenty kill -9s.
	$(BIN)/pytest -n 2 -m long -rP --show-capture=stdout

results: install  ## The demo over three seeds, its control, and the base with room to finish.
	PATH="$(abspath $(BIN)):$$PATH" launch/seeds.sh quickstart runs/results 0 1 2
	PATH="$(abspath $(BIN)):$$PATH" launch/seeds.sh shuffled_control runs/results 0 1 2
	$(BIN)/reef-jax eval --config=quickstart --config.sampling.max_new_tokens=256

gsm8k: install  ## gsm8k_grpo on local copies of the GSM8K files.
	$(BIN)/reef-jax run --config=gsm8k_grpo --workdir=runs/gsm8k_grpo \
		--config.data.train="$(GSM8K)/train.jsonl" --config.data.eval="$(GSM8K)/test.jsonl"

homework: install  ## homework_cpu over three seeds, its frozen control, and their picture.
	PATH="$(abspath $(BIN)):$$PATH" launch/seeds.sh homework_cpu runs/homework 0 1 2 \
		--config.data.train="$(GSM8K)/test.jsonl"
	PATH="$(abspath $(BIN)):$$PATH" launch/seeds.sh frozen_control runs/homework 0 \
		--config.data.train="$(GSM8K)/test.jsonl"
	$(BIN)/python -m reef_jax.experiments.homework.picture docs/homework.png runs/homework/*

harness: $(VENV)/.dev  ## The four harness recipes, the gepa package beside ours, and their table.
	PATH="$(abspath $(BIN)):$$PATH" launch/seeds.sh gepa runs/harness 0 1 2 3 4
	$(BIN)/python third_party/gepa_driver.py runs/harness/gepa_package 0 1 2 3 4
	for recipe in reefine skillclaw meta_harness; do \
		PATH="$(abspath $(BIN)):$$PATH" launch/seeds.sh $$recipe runs/harness 0 || exit; done
	$(BIN)/python -m reef_jax.experiments.search_results runs/harness/*/

bench-serve: install  ## The server's tokens a second, for one client and for 16.
	$(BIN)/reef-jax bench --config=serve --config.sampling.max_new_tokens=96 --clients=16 \
		--tasks="$(GSM8K)/train.jsonl"

bench: install $(REFERENCE)/.installed  ## A whole step, side by side with TRL.
	$(BIN)/python third_party/compare_step.py --tasks="$(GSM8K)/train.jsonl" \
		--reference_python=$(REFERENCE)/bin/python

install: $(VENV)/.installed

$(VENV)/.installed: setup.cfg pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

$(REFERENCE)/.installed: third_party/requirements.txt
	$(PYTHON) -m venv $(REFERENCE)
	$(REFERENCE)/bin/python -m pip install --quiet --requirement $<
	touch $@
