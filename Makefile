# Every target does its own set-up. Settings: PYTHON, VENV, JOBS, and ARGS for the demos and the benchmarks.
SHELL := bash
.SHELLFLAGS := -eu -o pipefail -c
.NOTPARALLEL:
.DEFAULT_GOAL := help

PRESET ?= release
# Runs what follows with the Python that the set-up chose, and with the package and programs of build/dev.
WITH_DEV := . build/env.sh && export PYTHONPATH="$(CURDIR)/build/dev/python" PATH="$(CURDIR)/build/dev/bin:$$PATH" &&
CTEST := . build/env.sh && ctest --output-on-failure --no-tests=error --test-dir
ACROSS_HOSTS := FSDP_TEST_HOSTS=1 "$$PYTHON" -m pytest tests/python/backend tests/python/fsdp

.PHONY: help demo demo-llama build stress lint format bench sources clean
.PHONY: test test-streams test-gpu test-sanitizers test-install test-launchers test-families test-published test-programs
.PHONY: test-hosts test-transports test-layouts test-engine-asan test-frameworks test-kills
.PHONY: test-oldest test-s3 bench-s3 test-verbs test-tsan-large test-same-bits

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 18

demo: ## Train a GPT on two ranks, from C++
	@scripts/setup.sh build
	@scripts/build.sh $(PRESET) shoal_cli gpt
	build/$(PRESET)/bin/shoal run -n 2 build/$(PRESET)/bin/gpt $(ARGS)

demo-llama: ## Fine-tune a published Llama from C++, sharded or with ARGS="--tensor-parallel 2"
	@scripts/setup.sh llama
	@scripts/build.sh $(PRESET) shoal_cli llama
	@. build/env.sh && "$$PYTHON" examples/llama.py --programs build/$(PRESET)/bin $(ARGS)

build: ## Build everything, with tests and the Python package, in build/dev
	@scripts/setup.sh test
	@scripts/build.sh dev

test: build ## Run the C++ and Python tests
	@$(CTEST) build/dev --parallel 2
	@$(WITH_DEV) "$$PYTHON" -m pytest

test-streams: ## Run only the tests on the simulated accelerator
	@scripts/setup.sh test
	@scripts/build.sh dev streams_tests
	@$(CTEST) build/dev -R '^streams'

test-gpu: ## Run the tests that need a GPU; after `make sources` it needs no network
	@bash tests/gpu/run.sh

test-programs: build ## Run 20,000 random programs of user actions against one process and FSDP2
	@$(WITH_DEV) FSDP_TEST_PROGRAMS=0:20000 "$$PYTHON" -m pytest -s tests/python/fsdp/test_fsdp_programs.py

test-hosts: build ## Run the engine's Python tests across unequal hosts, with ranks delayed at random
	@$(WITH_DEV) FSDP_TEST_HOSTS=1 "$$PYTHON" -m pytest tests/python/fsdp

test-transports: build ## Run comm's, the backend's and the engine's tests whole, with a key, in the clear and over libfabric
	@$(CTEST) build/dev -C whole -R _whole
	@$(WITH_DEV) SHOAL_KEY_FILE="$(CURDIR)/build/dev/tests/comm/test.key" $(ACROSS_HOSTS)
	@$(WITH_DEV) LD_LIBRARY_PATH="$(CURDIR)/build/dev/strict" STRICT_LIBFABRIC=1 FI_PROVIDER=tcp "$$PYTHON" -m pytest tests/python/backend

test-verbs: ## Run comm's conformance tests over libfabric's verbs provider, on soft-RoCE in a QEMU guest
	@scripts/setup.sh verbs
	@scripts/build.sh comm comm_tests
	@tests/verbs/run.sh build/comm/bin/comm_tests

test-kills: build ## Kill ranks at 1,000 random moments, and compare the bits with an undisturbed run's
	@$(WITH_DEV) SURVIVAL_TEST_KILLS=1000 "$$PYTHON" -m pytest tests/python/survival -k test_kills
	@$(WITH_DEV) SURVIVAL_TEST_PROGRAM_KILLS=1000 "$$PYTHON" -m pytest -s tests/python/survival/test_killed_programs.py

test-same-bits: build ## Train three stock models with microbatches in 300 random layouts, and compare their hashes
	@$(WITH_DEV) FSDP_TEST_SAME_BITS=100 "$$PYTHON" -m pytest tests/python/fsdp/test_fsdp_microbatches.py

test-sanitizers: ## Run the tests of comm under ThreadSanitizer and AddressSanitizer
	@scripts/setup.sh test
	@for preset in tsan asan; do scripts/build.sh $$preset; $(CTEST) build/$$preset; done

test-tsan-large: ## Run comm's largest layouts under ThreadSanitizer
	@scripts/setup.sh test
	@scripts/build.sh tsan
	@$(CTEST) build/tsan -C whole -R comm_large

test-layouts: build ## Train and resume in 2,100 pairs of random meshes and placements, against one process
	@$(WITH_DEV) FSDP_TEST_LAYOUTS=300 "$$PYTHON" -m pytest tests/python/fsdp/test_fsdp_layouts.py
	@FSDP_TEST_LAYOUTS=300 build/dev/bin/checkpoint_tests --gtest_filter='Layouts.*'

test-engine-asan: ## Run the engine's C++ tests under AddressSanitizer
	@scripts/setup.sh test
	@scripts/build.sh asan-engine fsdp_test streams_tests
	@$(CTEST) build/asan-engine -R '^(fsdp|streams)'

test-install: ## Install in every supported way, outside the checkout, and train
	@scripts/setup.sh test
	@. build/env.sh && scripts/check_install.sh

test-launchers: ## As root, run jobs under real Slurm, MPICH and torchrun, between network namespaces
	@scripts/setup.sh launchers
	@scripts/build.sh dev shoal_cli shoal_python
	@$(WITH_DEV) PYTHONPATH+=:tests/python "$$PYTHON" -m pytest tests/launchers

test-frameworks: ## Run unchanged programs of Trainer, TRL, Lightning, DeepSpeed, torchtitan and others on Shoal
	@scripts/setup.sh test
	@scripts/build.sh dev shoal_cli shoal_python
	@$(WITH_DEV) python=$$(scripts/frameworks.sh) && TEST_FRAMEWORKS=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
	  "$$python" -m pytest tests/frameworks $(ARGS)

test-families: ## Load and export a tiny model of every family in transformers
	@scripts/setup.sh test
	@scripts/build.sh dev shoal_python
	@$(WITH_DEV) PYTHONPATH+=:tests/python OMP_NUM_THREADS=1 HF_HUB_OFFLINE=1 "$$PYTHON" tests/python/checkpoint/sweep.py $(ARGS)

test-published: ## Load and export five published models, which takes 1.3 GB of downloads
	@scripts/setup.sh test
	@scripts/build.sh dev shoal_python
	@$(WITH_DEV) TEST_PUBLISHED=1 "$$PYTHON" -m pytest tests/python/checkpoint/test_published.py

test-oldest: ## Run the tests of Hugging Face models, and the sweep, with the oldest supported releases
	@scripts/setup.sh test
	@scripts/build.sh dev shoal_cli shoal_python
	@$(WITH_DEV) PYTHONPATH+=:$$(scripts/oldest.sh) && TEST_PUBLISHED=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 "$$PYTHON" -m pytest \
	  $(foreach name,adapters families pretrained published state_dicts,tests/python/checkpoint/test_$(name).py) && \
	  PYTHONPATH+=:tests/python OMP_NUM_THREADS=1 HF_HUB_OFFLINE=1 "$$PYTHON" tests/python/checkpoint/sweep.py $(ARGS)

test-s3: ## Run the tests of object stores against SeaweedFS, with 200 kills
	@scripts/setup.sh test
	@scripts/build.sh dev shoal_cli shoal_python
	@$(WITH_DEV) PATH+=:$$(scripts/seaweedfs.sh) && TEST_S3_SERVER=seaweedfs TEST_S3_KILLS=200 \
	  "$$PYTHON" -m pytest -s tests/python/checkpoint/test_stores.py

bench-s3: ## Time checkpoints of 1 GB in SeaweedFS, beside PyTorch's and a plain copy
	@scripts/setup.sh test
	@scripts/build.sh dev shoal_python
	@$(WITH_DEV) PATH+=:$$(scripts/seaweedfs.sh) && "$$PYTHON" bench/checkpoint_times.py --s3 $(ARGS)

stress: build ## Run the chaos and soak tests at full length
	@$(WITH_DEV) "$$PYTHON" -m pytest -s tests/python/system/test_chaos.py tests/python/system/test_soak.py --full-length

lint: ## Check formatting, types and the linters' rules
	@scripts/setup.sh lint
	@scripts/build.sh dev shoal_comm
	@. build/env.sh && scripts/lint.sh

format: ## Format all sources
	@scripts/setup.sh lint
	@. build/env.sh && scripts/lint.sh --format

bench: ## Rerun every comparison and redraw the plots in docs/
	@scripts/setup.sh bench
	@scripts/build.sh dev shoal_cli shoal_python
	@$(WITH_DEV) "$$PYTHON" bench/compare.py $(ARGS)

sources: ## Put third-party sources in .deps, for a machine with no network
	@cmake -P cmake/ShoalSources.cmake

clean: ## Remove everything built
	rm -rf build dist
