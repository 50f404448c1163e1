# Every target sets up .venv on first use. `make test PYTHON=python3` uses that Python instead.
# ARGS goes to the program, as in `make demo ARGS="--text book.txt"`.

PYTHON ?= .venv/bin/python
ENV := $(if $(filter .venv/bin/python,$(PYTHON)),.venv/.ready)
export PYTHONPATH := $(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH))
# The environments are installed without bytecode, which Python then writes for what it imports.
unexport PYTHONDONTWRITEBYTECODE
RANKS ?= $(shell $(PYTHON) -c 'import torch; print(torch.cuda.device_count() or 2)')

# Without the last of these, torch_xla looks for a cloud's metadata server.
XLA := LD_LIBRARY_PATH=$(CURDIR)/.venv-xla/lib PJRT_DEVICE=CPU CPU_NUM_DEVICES=4 \
	TPU_SKIP_MDS_QUERY=1 .venv-xla/bin/python

EXTRAS := PYTHONPATH=$(PYTHONPATH):$(CURDIR)/.venv-bench PATH="$$PATH:$(CURDIR)/.venv-bench/bin"
TORCHRUN = OMP_NUM_THREADS=$${OMP_NUM_THREADS:-1} $(PYTHON) -m torch.distributed.run --standalone \
	--local-addr 127.0.0.1 --nproc-per-node $(RANKS)
PYTEST = -m pytest -q --numprocesses 2 --dist loadfile --no-loadscope-reorder
SIMULATED := PYTHONPATH=$(PYTHONPATH):$(CURDIR)/tests/simulator SHARDWISE_TEST_DEVICE=sim

# The GPU targets install nothing: without .venv they use python3 and its torch.
# `make test-gpu GPU=sim` rehearses them on one simulated card.
GPU ?= cuda
ON_GPU = $(if $(filter sim,$(GPU)),$(SIMULATED) SIM_VISIBLE_DEVICES=0,SHARDWISE_TEST_DEVICE=$(GPU))
GPU_PYTHON = $(ON_GPU) HF_HUB_OFFLINE=1 $(if $(wildcard $(ENV))$(if $(ENV),,given),$(PYTHON),python3)
ON_SHARED_CARD = SHARDWISE_TEST_BACKEND=gloo $(GPU_PYTHON) $(PYTEST)
GPU_PARTS := $(addprefix test-gpu-,engine hooks meshes hf nccl 1B 8B)

.PHONY: demo test test-slow test-device test-operators test-latest test-xla test-gpu $(GPU_PARTS) has-gpu lint bench \
	bench-all bench-alone bench-growth bench-counts bench-link bench-8bit bench-load bench-plan bench-trainer \
	bench-calls bench-sequences bench-experts bench-generation bench-muon \
	bench-scale bench-xla record record-check test-torchtitan

demo: $(ENV)
	$(TORCHRUN) examples/finetune.py $(ARGS)

test: $(ENV)
	$(PYTHON) $(PYTEST) -m "not slow" $(ARGS)

test-slow: $(ENV)
	$(PYTHON) $(PYTEST) -m slow $(ARGS)
test-device: $(ENV)
	$(SIMULATED) $(PYTHON) $(PYTEST) -m "not slow" $(ARGS)

test-operators: $(ENV)
	SHARDWISE_TEST_OPERATORS=all $(PYTHON) -m pytest -q tests/eager/test_operator_database.py $(ARGS)

test-latest:
	test -x .venv-latest/bin/python || python3 -m venv .venv-latest
	.venv-latest/bin/python -m pip install --quiet --no-compile --upgrade --upgrade-strategy eager \
		--editable '.[dev]'
	.venv-latest/bin/python -m pip list | grep -E '^(torch|transformers|accelerate|peft|trl) '
	.venv-latest/bin/python $(PYTEST) $(ARGS)

test-torchtitan: .venv-titan/.ready
	PYTHONPATH=$(PYTHONPATH):$(CURDIR)/.venv-titan $(PYTHON) scripts/titan/compare.py $(ARGS)

# Each part is a target of its own, for machines that limit how long a command may run.
test-gpu: $(GPU_PARTS)

$(GPU_PARTS): has-gpu

has-gpu:
	@$(GPU_PYTHON) -c 'import sys, torch; sys.exit(None if torch.accelerator.is_available() else \
		f"The torch of {sys.executable} sees no GPU. Name another with PYTHON=.")'

# NCCL refuses two ranks on one card, so in these four parts gloo connects the ranks.
test-gpu-engine:
	$(ON_SHARED_CARD) tests/engine tests/api tests/comm/test_transport.py $(ARGS)

test-gpu-hooks:
	$(ON_SHARED_CARD) tests/hooks tests/eager tests/fsdp tests/device $(ARGS)

test-gpu-meshes:
	$(ON_SHARED_CARD) tests/meshes tests/checkpoint $(ARGS)

test-gpu-hf:
	$(ON_SHARED_CARD) tests/hf $(ARGS)

# One rank for each card. A single rank still sends everything through NCCL.
test-gpu-nccl:
	$(GPU_PYTHON) $(PYTEST) tests/engine/test_parity.py tests/engine/test_autograd.py \
		tests/hooks/test_optimizers.py tests/api/test_functions.py tests/comm/test_transport.py \
		tests/device tests/test_package.py $(ARGS)

test-gpu-1B test-gpu-8B: test-gpu-%:
	$(GPU_PYTHON) benchmarks/one_gpu.py $(if $(filter sim,$(GPU)),tiny,$*)

# These flags halve the time that compiling takes. They leave the sharding passes as they are.
test-xla: .venv-xla/.ready
	XLA_FLAGS="--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true" \
		$(XLA) -m pytest -q tests/xla $(ARGS)

bench-xla: .venv-xla/.ready
	$(XLA) benchmarks/xla.py $(ARGS)

record record-check: RANKS = 4
record record-check: $(ENV)
	$(TORCHRUN) scripts/record.py $(if $(filter record-check,$@),--check)

lint: $(ENV)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

bench: $(ENV)
	$(PYTHON) benchmarks/compare.py $(ARGS)

bench-all: .venv-bench/.ready
	$(EXTRAS) $(PYTHON) benchmarks/compare.py $(or $(ARGS),all) --json build/steps.json
	$(EXTRAS) $(PYTHON) benchmarks/chart.py build/steps.json build/steps.png

bench-alone: $(ENV)
	$(TORCHRUN) benchmarks/lone_ranks.py $(ARGS)

bench-calls bench-generation bench-muon: bench-%: $(ENV)
	$(TORCHRUN) benchmarks/$*.py $(ARGS)

bench-sequences bench-experts: bench-%: $(ENV)
	$(PYTHON) benchmarks/$*.py $(ARGS)

bench-growth: $(ENV)
	$(PYTHON) benchmarks/growth.py $(ARGS)

bench-counts: $(ENV)
	$(PYTHON) benchmarks/counts.py $(ARGS)

bench-link: $(ENV)
	$(PYTHON) benchmarks/slow_link.py $(ARGS)

bench-8bit: .venv-bench/.ready
	$(TORCHRUN) benchmarks/eight_bits.py $(ARGS) --json build/eight-bits.json
	$(EXTRAS) $(PYTHON) benchmarks/chart.py build/eight-bits.json build/eight-bits.png

bench-load: $(ENV)
	$(PYTHON) benchmarks/loading.py $(ARGS)

bench-trainer: $(ENV)
	$(TORCHRUN) benchmarks/trainer.py $(ARGS)

bench-plan: $(ENV)
	$(PYTHON) benchmarks/planning.py $(ARGS)

bench-scale: $(ENV)
	$(PYTHON) benchmarks/scale.py $(ARGS)

.venv/.ready: pyproject.toml scripts/setup.sh
	sh scripts/setup.sh
	touch $@

# Apart from .venv, since Accelerate behaves differently where it finds DeepSpeed.
.venv-bench/.ready: $(ENV)
	$(PYTHON) -m pip install --quiet --upgrade --target .venv-bench --no-deps --no-build-isolation \
		deepspeed==0.20.3 einops hjson msgpack ninja py-cpuinfo \
		matplotlib contourpy cycler fonttools kiwisolver pyparsing
	touch $@

# torchtitan 0.4 needs a newer torch than .venv has.
.venv-titan/.ready: $(ENV)
	$(PYTHON) -m pip install --quiet --no-compile --upgrade --target .venv-titan --no-deps \
		torchtitan==0.3.0 spmd_types==0.2.3 torch_checkpointing==0.1.1 tyro==1.0.17 typeguard \
		docstring_parser einops tensorboard==2.22.0 protobuf absl-py
	touch $@

.venv-xla/.ready: scripts/setup-xla.sh
	sh scripts/setup-xla.sh
	touch $@
