# Every target installs what it needs into .venv. Choose the interpreter with PYTHON=python3.12.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
REFERENCE := .venv-reference
TUNIX := .venv-tunix
LLAMA_CPP := .venv-llama-cpp
LIBTPU := .venv-libtpu
PEERS := .venv-peers
CLIENTS := .venv-clients
CUDA := .venv-cuda
NEWEST := .venv-newest
NEWER_PYTHON ?= $$(.ci/newer-python)
# The JAX of `make check-gpus`: the last that compiles cuDNN's calls without a driver.
GPU_JAX ?= 0.11.2
# A folder with gsm8k/train.jsonl and gsm8k/test.jsonl; docs/development.md says where to get them.
GSM8K = $(or $(REEF_DATA_DIR),$(error Set REEF_DATA_DIR: see docs/development.md))/gsm8k
SWEEP := PATH="$(abspath $(BIN)):$$PATH" launch/sweep.sh

.PHONY: demo help test lint parity check-runs models olmo-gsm8k check-pods check-gpus check-newest extras clients newcomer proposers must-win methods environments episodes ideas rlhf counting recipes stress results svamp gsm8k gpu-check docs counts fixtures homework homework-trials homework-olmo homework-long homework-rewards homework-anchor sdpo harness harness-svamp two-loops two-loops-tuning two-loops-svamp circles scaling bench bench-counts bench-peers bench-uneven bench-episodes bench-serve install

demo: install  ## A pretrained model learns by GRPO. Run it again to resume.
	$(BIN)/reef-jax run --config=quickstart --workdir=runs/quickstart

help:  ## This list.
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "%-16s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

test: $(VENV)/.dev  ## The quick tests of every area, on tiny models.
	.ci/bubblewrap
	$(BIN)/python -m compileall -q reef_jax  # Many tests start a process, which would compile it anew.
	$(BIN)/pytest -n 2 --dist=worksteal -m "not (parity or slow or long or must_win or pods or gpus or extras or clients or large)"

check-runs: $(VENV)/.dev  ## The slower tests: learning, resuming, the manual, the examples and stored runs.
	$(BIN)/pytest -n 2 --dist=worksteal -m "slow and not (long or pods)"

lint: $(VENV)/.dev  ## ruff, mypy and import-linter.
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

parity: $(VENV)/.dev $(REFERENCE)/.installed  ## Log-probs against transformers and PEFT.
	REEF_REFERENCE_PYTHON=$(abspath $(REFERENCE))/bin/python $(BIN)/pytest -n 2 -m "parity and not large" -rP --show-capture=stdout

models: $(VENV)/.dev $(REFERENCE)/.installed  ## OLMo-2-1B and SmolLM3-3B: parity, thinking, tools, training.
	# Each test has a process of its own, since two such models do not fit in 24 GB.
	$(BIN)/pytest -m large --collect-only -q | grep :: | \
		REEF_REFERENCE_PYTHON=$(abspath $(REFERENCE))/bin/python xargs -n 1 $(BIN)/pytest -rP --show-capture=stdout

olmo-gsm8k: install  ## OLMo-2-1B's published GSM8K figure.
	mkdir -p runs
	$(BIN)/reef-jax eval --config=gsm8k_olmo --replies=runs/olmo-gsm8k.json --config.data.eval="$(GSM8K)/test.jsonl"

check-pods: $(VENV)/.dev  ## Several processes, the TPU compiler and the launchers, with only loopback.
	shellcheck --external-sources --source-path=SCRIPTDIR launch/*.sh .ci/*
	$(MAKE) $(VENV)/.libtpu || { echo "NO LIBTPU: the TPU compiler's tests cannot run." >&2; test -z "$(NEED_LIBTPU)"; }
	REEF_LIBTPU=$(abspath $(LIBTPU)) bwrap --dev-bind / / --unshare-net --unshare-uts --hostname localhost \
		$(BIN)/pytest -n 2 -m pods -rsP --show-capture=stdout

check-gpus: $(CUDA)/.jax-$(GPU_JAX)  ## Compiles for GPUs that are not here, and counts what the programs do.
	JAX_PLATFORMS=cpu JAX_ENABLE_COMPILATION_CACHE=false XLA_FLAGS="$$XLA_FLAGS --xla_gpu_mock_custom_calls=true" \
		$(CUDA)/bin/pytest -n 2 tests/bench/test_gpus.py -rsP --show-capture=stdout

$(CUDA)/.jax-$(GPU_JAX): setup.cfg
	test -d $(CUDA) || $(NEWER_PYTHON) -m venv $(CUDA)
	$(CUDA)/bin/python -m pip install --quiet --editable ".[cuda,dev]" "jax==$(GPU_JAX)"
	rm -f $(CUDA)/.jax-* && touch $@

NEWEST_TESTS := kernels kernel_checks pages model families meshes overlap draw step checkpoints
check-newest:  ## The kernels' and the models' tests on the newest JAX, where a deprecation is an error.
	test -d $(NEWEST) || $(NEWER_PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/python -m pip install --quiet --upgrade --editable ".[dev]" jax
	$(NEWEST)/bin/python -c 'import jax, sys; print("JAX", jax.__version__, "on Python", sys.version)'
	$(NEWEST)/bin/pytest -n 2 $(wildcard $(NEWEST_TESTS:%=tests/*/test_%.py))

extras: $(VENV)/.dev $(PEERS)/.installed  ## The optional extras, against the real packages, with only loopback.
	$(BIN)/python -m pip install --quiet --editable ".[openenv,reasoning-gym,wandb]"
	REEF_PEERS_PYTHON=$(abspath $(PEERS))/bin/python bwrap --dev-bind / / --unshare-net $(BIN)/pytest -n 2 -m extras

$(PEERS)/.installed:
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python -m pip install --quiet openenv==0.10.0 verifiers==0.3.1
	touch $@

clients: $(VENV)/.dev $(CLIENTS)/.installed  ## Claude Code, Codex, opencode, two libraries and lm-eval, with only loopback.
	REEF_CLIENTS=$(abspath $(CLIENTS)) bwrap --dev-bind / / --unshare-net $(BIN)/pytest -n 2 -m clients -rP --show-capture=stdout

$(CLIENTS)/.installed: third_party/clients/requirements.txt third_party/clients/package.json
	$(PYTHON) -m venv $(CLIENTS)
	$(CLIENTS)/bin/python -m pip install --quiet --requirement $<
	cp third_party/clients/package.json $(CLIENTS)
	npm install --prefix $(CLIENTS)
	touch $@

newcomer: $(VENV)/.dev  ## The tutorial and the README, from a wheel and from a git URL. SHORT=1 cuts their runs short.
	PYTHONPATH=tests $(BIN)/python -m support.newcomer wheel $(if $(SHORT),--short)
	PYTHONPATH=tests $(BIN)/python -m support.newcomer git $(if $(SHORT),--short)

stress: $(VENV)/.dev  ## 2,000 requests during training, and twenty kill -9s.
	$(BIN)/pytest -n 2 -m long -rP --show-capture=stdout

scaling: $(VENV)/.dev  ## Ten times the steps, the tasks, the records and the length.
	$(BIN)/pytest tests/e2e/test_scaling.py -rP --show-capture=stdout

results: install  ## The demo over three seeds, its control, and the base with room to finish.
	$(SWEEP) --out=runs/results --seeds=0,1,2 -- quickstart quickstart_stale shuffled_control
	$(BIN)/reef-jax eval --config=quickstart_long_replies

SEEDS ?= 0
METHODS := $(SWEEP) --out=runs/methods --seeds=$(SEEDS)
methods: install  ## GRPO, SFT, SDFT, SDPO and OPD on the same terms, and GRPO after SFT.
	$(METHODS) -- forgetting sft:forgetting sdft:forgetting sdpo:forgetting opd:forgetting
	for seed in $$(echo $(SEEDS) | tr , ' '); do \
		$(METHODS) --seeds=$$seed --suffix=_after_sft -- forgetting --config.model.name=runs/methods/sft_forgetting-seed$$seed || exit; \
	done

SDPO = $(SWEEP) --out=runs/sdpo
sdpo: SEEDS = 0,1,2
sdpo: install  ## SDPO with room to finish, beside a frozen teacher, shuffled rewards and GRPO.
	$(SDPO) --seeds=$(SEEDS) -- $(addprefix sdpo_trial:,sdpo frozen_teacher shuffled grpo)
	$(BIN)/reef-jax report runs/sdpo/*-seed*/ --out=runs/sdpo/report.html

environments: install  ## GRPO on a task of reasoning-gym and in a multi-turn environment, with controls.
	$(BIN)/python -m pip install --quiet --editable ".[reasoning-gym]"
	$(METHODS) -- chain_sum shuffled_control:chain_sum
	$(METHODS) -- hints shuffled_control:hints

episodes: install  ## GRPO on a coding agent's episodes: in step, ahead of the update, and a control.
	$(METHODS) -- code_agent_grpo code_agent_stale shuffled_control:code_agent_stale

IDEAS := $(SWEEP) --out=runs/ideas --seeds=$(SEEDS)
ideas: install  ## PPO, a curriculum and the entropy example, beside GRPO and its control.
	$(IDEAS) -- ideas ideas:curriculum --config.eval.every=4
	$(IDEAS) -- ppo:ideas ideas:high_entropy shuffled_control:ideas

FROM_SFT := --config.model.name=runs/rlhf/sft
rlhf: install  ## SFT, a reward model and PPO against it; and DPO on the same pairs.
	$(BIN)/reef-jax run --config=rlhf:sft --workdir=runs/rlhf/sft
	$(BIN)/reef-jax run --config=rlhf:reward_model $(FROM_SFT) --workdir=runs/rlhf/reward_model
	$(BIN)/reef-jax run --config=rlhf:ppo $(FROM_SFT) --config.reward=model:runs/rlhf/reward_model --workdir=runs/rlhf/ppo
	$(BIN)/reef-jax run --config=rlhf:dpo $(FROM_SFT) --workdir=runs/rlhf/dpo

counting: install  ## SmolVLM learns to count by GRPO, beside shuffled rewards and blank pictures.
	$(BIN)/reef-jax run --config=counting --workdir=runs/counting/grpo
	$(BIN)/reef-jax run --config=shuffled_control:counting --workdir=runs/counting/shuffled --config.eval.before_from=runs/counting/grpo
	$(BIN)/reef-jax run --config=counting_blank --workdir=runs/counting/blank

SAME_BASE := --config.eval.before_from=runs/svamp/svamp_grpo-seed0
svamp: install  ## svamp_grpo over three seeds, its shuffled-reward control, and the base with a better prompt.
	$(SWEEP) --out=runs/svamp --seeds=0 -- svamp_grpo
	$(SWEEP) --out=runs/svamp --seeds=1,2 -- svamp_grpo $(SAME_BASE)
	$(SWEEP) --out=runs/svamp --seeds=0 -- shuffled_control:svamp_grpo $(SAME_BASE)
	$(BIN)/reef-jax report runs/svamp/*-seed*/ --out=runs/svamp/report.html
	$(BIN)/reef-jax eval --config=svamp_prompted

gsm8k: install  ## gsm8k_grpo on local copies of the GSM8K files.
	$(BIN)/reef-jax run --config=gsm8k_grpo --workdir=runs/gsm8k_grpo \
		--config.data.train="$(GSM8K)/train.jsonl" --config.data.eval="$(GSM8K)/test.jsonl"

homework: install  ## homework_cpu over three seeds, its frozen control, and their picture.
	$(SWEEP) --out=runs/homework --seeds=0,1,2 -- homework_cpu \
		--config.data.train="$(GSM8K)/test.jsonl"
	$(SWEEP) --out=runs/homework --seeds=0 -- frozen_control \
		--config.data.train="$(GSM8K)/test.jsonl"
	$(BIN)/python -m reef_jax.experiments.homework.results docs/homework.png runs/homework/*

BFLOAT16 := --config.model.dtype=bfloat16
TRIALS = $(SWEEP) --out=runs/homework_trials --seeds=0
homework-trials: install  ## Ways for OLMo-2-1B to learn from the student, on other problems.
	$(TRIALS) -- $(addprefix homework_trial:,anchor teacher light_teacher approvals rejections no_momentum rewrite) \
		--config.data.train="$(GSM8K)/train.jsonl"
	$(TRIALS) -- homework_trial:rewards homework_trial:gate $(BFLOAT16) \
		--config.data.train="$(GSM8K)/train.jsonl"
	$(TRIALS) -- frozen_control:homework_trial --config.homework.parallel=32 \
		--config.data.train="$(GSM8K)/train.jsonl"
	$(BIN)/python -m reef_jax.experiments.homework.results runs/homework_trials.png runs/homework_trials/*

GRADED = --config.homework.problems=reference --config.data.train="$(GSM8K)/test.jsonl"
ALL_GRADED = --config.steps=72 $(GRADED)
OLMO = $(SWEEP) --out=runs/homework_olmo
homework-olmo: SEEDS = 0,1,2
homework-olmo: install  ## OLMo-2-1B's 72 sessions, with a gate and without, and its frozen control.
	$(OLMO) --seeds=$(SEEDS) -- homework_olmo $(GRADED)
	$(OLMO) --seeds=$(SEEDS) -- homework_trial:gate $(BFLOAT16) $(ALL_GRADED) \
		--config.data.eval="$(GSM8K)/train.jsonl"
	$(OLMO) --seeds=$(SEEDS) -- frozen_control:homework_olmo --config.homework.parallel=72 $(GRADED)
	$(BIN)/python -m reef_jax.experiments.homework.results docs/homework-olmo.png runs/homework_olmo/*

LONG = $(SWEEP) --out=runs/homework_long
homework-long: install  ## Three of the trials on those 72 problems, for one seed each.
	$(LONG) --seeds=0 -- homework_trial:approvals homework_trial:no_momentum $(ALL_GRADED)
	$(LONG) --seeds=0 -- frozen_control:homework_trial --config.homework.parallel=72 $(ALL_GRADED)
	$(LONG) --seeds=1 -- homework_trial:small_steps $(BFLOAT16) $(ALL_GRADED)
	$(LONG) --seeds=1 -- frozen_control:homework_olmo --config.homework.parallel=72 $(GRADED)
	for seed in 0 1; do \
		$(BIN)/python -m reef_jax.experiments.homework.results runs/homework_long$$seed.png runs/homework_long/*-seed$$seed || exit; \
	done

homework-rewards: install  ## The first 36 of those sessions, learning from both verdicts.
	$(SWEEP) --out=runs/homework_rewards --seeds=0,1,2 -- homework_trial:rewards frozen_control:homework_trial \
		--config.steps=36 $(GRADED)

ANCHOR = $(SWEEP) --out=runs/homework_anchor --seeds=0,1,2
homework-anchor: install  ## The same 36, with the base model as the teacher, as `serve_openclaw` has it.
	$(ANCHOR) -- homework_trial:anchor $(BFLOAT16) --config.steps=36 $(GRADED)
	$(ANCHOR) -- frozen_control:homework_trial --config.homework.parallel=36 $(BFLOAT16) --config.steps=36 $(GRADED)
	$(BIN)/python -m reef_jax.experiments.homework.results runs/homework_anchor.png runs/homework_anchor/*

harness: $(VENV)/.dev  ## The four harness recipes, the gepa package beside ours, and their table.
	$(SWEEP) --out=runs/harness --seeds=0,1,2 -- gepa
	$(BIN)/python third_party/gepa_driver.py runs/harness/gepa_package 0
	$(SWEEP) --out=runs/harness -- reefine skillclaw meta_harness
	$(BIN)/reef-jax report runs/harness/*-seed*/ --out=runs/harness/report.html

SEARCHES = $(SWEEP) --out=runs/svamp_search
harness-svamp: install  ## The harness recipes on SVAMP, with room for a reply to finish.
	$(SEARCHES) --seeds=0 -- svamp_search:ace
	$(SEARCHES) --seeds=0 -- $(addprefix svamp_search:,gepa reefine skillclaw meta_harness reasoning_bank) \
		--config.eval.before_from=runs/svamp_search/svamp_search_ace-seed0
	$(BIN)/reef-jax report runs/svamp_search/*-seed*/ --out=runs/svamp_search/report.html

proposers: $(VENV)/.dev  ## The forms that need a capable proposer or judge, with SmolLM3-3B. It needs 16 GB.
	PYTHONPATH=tests $(BIN)/python -m support.real_forms runs/proposers

two-loops: install  ## The four arms on generated tasks, over three seeds, and their tables.
	$(SWEEP) --out=runs/two_loops --seeds=0,1,2 -- two_loops
	$(BIN)/reef-jax report runs/two_loops/*-seed*/ --out=runs/two_loops/report.html

TUNED := low_rate middle_rate high_rate few_tasks some_tasks many_tasks
two-loops-tuning: install  ## Three settings of GRPO and three of GEPA, on validation tasks.
	$(SWEEP) --out=runs/two_loops_tuning -- $(addprefix two_loops_tuning:,$(TUNED))

SVAMP_LOOPS = $(SWEEP) --out=runs/two_loops_svamp
two-loops-svamp: install  ## The arms on SVAMP, with one that has a plain prompt, and the README's picture.
	$(SVAMP_LOOPS) --seeds=0 -- two_loops_svamp
	$(SVAMP_LOOPS) --seeds=1,2 -- two_loops_svamp --config.eval.before_from=runs/two_loops_svamp/two_loops_svamp-seed0
	$(BIN)/reef-jax report runs/two_loops_svamp/*-seed*/ --out=runs/two_loops_svamp/report.html --picture=docs/two-loops.png

circles: install  ## Circle packing, with a model that writes programs.
	$(BIN)/reef-jax run --config=circles --workdir=runs/circles

recipes: install  ## The other weight recipes, and discovery with its controls.
	$(SWEEP) --out=runs/recipes -- code_grpo process_rewards sao
	$(SWEEP) --out=runs/recipes --seeds=0,1,2 -- ttt_discover ttt_discover_frozen ttt_discover_best_of_n
	$(SWEEP) --out=runs/recipes -- guidance_ttt guidance_ttt_frozen
	$(SWEEP) --out=runs/harness -- gepa
	test -d runs/recipes/harness || $(BIN)/reef-jax export runs/harness/gepa-seed0 runs/recipes/harness
	$(SWEEP) --out=runs/recipes -- distil --config.harness.folder=runs/recipes/harness

must-win: $(VENV)/.dev  ## SAO's critic, TTT-Discover, SDPO and ACE, on problems at which correct code must win.
	$(BIN)/reef-jax sample Hello --config=ttt_discover  # This downloads the model, since the tests are offline.
	$(BIN)/pytest -n 2 -m must_win -rP --show-capture=stdout

bench-serve: install  ## The server's tokens a second, for one client and for 16.
	$(BIN)/reef-jax bench --config=benchmark_serve --clients=16 --tasks="$(GSM8K)/train.jsonl"

COMPARE = $(BIN)/python third_party/compare.py --tasks="$(GSM8K)/train.jsonl" --reference_python=$(REFERENCE)/bin/python
ROUNDS ?= 3
bench: bench-counts bench-peers bench-uneven  ## The tables of docs/performance.md.

bench-counts: $(VENV)/.dev  ## Compiles, padding and cache memory, which do not depend on the machine.
	$(BIN)/pytest tests/bench/test_speed_counts.py -rP --show-capture=stdout

bench-peers: install $(REFERENCE)/.installed $(TUNIX)/.installed $(LLAMA_CPP)/bin/llama-batched-bench  ## Replies of one length, beside TRL, Tunix, transformers and llama.cpp.
	$(COMPARE) --rounds=$(ROUNDS) --steps=2 --tunix_python=$(TUNIX)/bin/python \
		--llama_cpp=$(LLAMA_CPP)/bin/llama-batched-bench

bench-uneven: install $(REFERENCE)/.installed  ## Log-normal lengths, in step and ahead of the update, beside TRL.
	$(COMPARE) --uneven --rounds=$(ROUNDS) --steps=2

COMMA := ,
AHEAD := rollout.max_staleness=2,
bench-episodes: install  ## Episodes with slow tools, ahead of the update and not.
	$(BIN)/python third_party/episodes.py sampling.slots=32 $(addprefix $(AHEAD)sampling.slots=,32 4)
	JAX_NUM_CPU_DEVICES=2 $(BIN)/python third_party/episodes.py \
		$(addprefix $(AHEAD)mesh.sampler_devices=1$(COMMA)sampling.slots=,4 4$(COMMA)rollout.prompts=5 8$(COMMA)rollout.prompts=8)
	$(BIN)/python third_party/episodes.py --steps=4 $(AHEAD)sampling.slots=32,rollout.prompts=16

# It installs nothing, since the machine may have no network. TINY=1 tries it on a CPU, and
# ONLY=check, choice or peer runs a third of it.
GPU_PYTHON ?= $(if $(wildcard $(VENV)/.installed),$(BIN)/python,$(PYTHON))
TORCH_PYTHON ?= $(if $(wildcard $(REFERENCE)/.installed),$(REFERENCE)/bin/python,$(GPU_PYTHON))
gpu-check:  ## Each kernel against XLA, learning, the time of each choice, and PyTorch's step.
	$(GPU_PYTHON) third_party/gpu_check.py --torch_python=$(TORCH_PYTHON) $(if $(TINY),--tiny --seconds=5000) $(if $(ONLY),--only $(ONLY))

docs: $(VENV)/.dev  ## Writes the API and config references again, from the source.
	PYTHONPATH=tests $(BIN)/python -m support.reference_pages

counts: $(VENV)/.dev  ## The size of the source, and the files that a GRPO step calls.
	PYTHONPATH=tests $(BIN)/python -m support.counts

fixtures: $(VENV)/.dev  ## The run directories that the commit RELEASE writes, for the tests.
	old=$$(mktemp -d) && trap 'rm -r $$old' EXIT && \
		git archive $(or $(RELEASE),$(error Set RELEASE to a commit)) reef_jax configs | tar -x -C $$old && \
		mv $$old/configs $$old/reef_jax && \
		PYTHONPATH=$$old:tests HF_HUB_OFFLINE=1 $(BIN)/python -P -m support.released_runs tests/data/runs-$(RELEASE).tar.xz

install: $(VENV)/.installed  ## The package and its command, in .venv.

$(VENV)/.installed: setup.cfg pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

# A folder apart, which only the child process of `reef-jax plan` ever has on its path.
$(VENV)/.libtpu: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(LIBTPU) \
		"$$($(BIN)/python -c 'from reef_jax.bench.plan import isolated; print(isolated.libtpu_requirement())')"
	touch $@

$(REFERENCE)/.installed: third_party/requirements.txt
	$(PYTHON) -m venv $(REFERENCE)
	$(REFERENCE)/bin/python -m pip install --quiet --requirement $<
	$(REFERENCE)/bin/python -m pip install --quiet --no-deps --upgrade --target $(REFERENCE)/trl-with-ppo trl==0.11.4
	touch $@

$(TUNIX)/.installed: third_party/requirements-tunix.txt
	$(PYTHON) -m venv $(TUNIX)
	$(TUNIX)/bin/python -m pip install --quiet --requirement $<
	touch $@

$(LLAMA_CPP)/bin/llama-batched-bench:
	micromamba create --yes --prefix $(abspath $(LLAMA_CPP)) --channel conda-forge 'llama.cpp=*=cpu*'
