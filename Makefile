PYTHON ?= python3
BIN := .venv/bin
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal
# pip compiles nothing, since few modules are ever imported. So the first process to import one must
# keep its bytecode, or each that the tests start would compile torch and the rest again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo docs reference examples test test-slow test-all test-saes test-minio test-oldest lint bench bench-quick gpu-check

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install
	TRANSFORMERS_VERBOSITY=error $(BIN)/python docs/demo.py

.venv-docs/installed: docs/requirements.txt
	$(PYTHON) -m venv .venv-docs
	.venv-docs/bin/python -m pip install --quiet --requirement $<
	touch $@

# With --strict, a broken link or anchor fails the build.
docs: .venv-docs/installed
	rm -rf site
	mkdir -p site/pages
	cp -R README.md CHANGELOG.md docs site/pages
	rm -rf site/pages/docs/*.py site/pages/docs/*.txt site/pages/docs/__pycache__
	.venv-docs/bin/zensical build --clean --strict
	@echo "To read the site, run: $(PYTHON) -m http.server --bind 127.0.0.1 --directory site/html"

reference: install
	$(BIN)/python docs/make_reference.py

# DATA is a folder with cities.csv. The guide to buckets needs a server, so it runs only if named.
PAGES ?= docs/tutorial.md $(filter-out %/remote.md,$(wildcard docs/guides/*.md))
examples: install
	$(BIN)/python docs/run_examples.py $(if $(DATA),--data $(DATA)) $(PAGES)

test: install
	$(PYTEST) -m "not slow and not exhaustive"

test-slow: install
	$(PYTEST) -m "slow and not exhaustive"

test-all: install
	$(PYTEST)

# The SAE libraries go in a folder of their own, so that they change no version in .venv.
.venv-saes/installed: tests/sae-libraries.txt .venv/installed
	rm -rf .venv-saes
	$(BIN)/python -m pip install --quiet --no-compile --no-deps --target .venv-saes --requirement $<
	touch $@

test-saes: .venv-saes/installed
	FCDB_TEST_SAES=1 PYTHONPATH=.venv-saes OMP_NUM_THREADS=1 $(BIN)/pytest tests/analysis/test_sae_libraries.py

.venv-minio/bin/minio:
	micromamba create --yes --quiet --prefix "$(CURDIR)/.venv-minio" --override-channels --channel conda-forge minio-server

# Each starts MinIO on 127.0.0.1, and stops it. SOAK=--soak makes many more trials.
MINIO ?= .venv-minio/bin/minio
test-minio: install $(filter .venv-minio/%,$(MINIO))
	FCDB_TEST_MINIO=$(MINIO) $(PYTEST) tests/store/test_remote*.py tests/store/test_copying_buckets.py
	$(BIN)/python tests/bucket_checks.py $(MINIO) $(SOAK)

# The tests only read files from trl, whose own requirements would rule out the oldest versions.
.venv-oldest/installed: pyproject.toml constraints-oldest.txt
	python3.11 -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet --no-compile --constraint constraints-oldest.txt --editable ".[test]"
	.venv-oldest/bin/pip install --quiet --no-deps --constraint constraints.txt trl
	touch $@

# Old libraries use what their newer dependencies deprecate, torch 2.9.0 warns of a call that one
# test makes, and the command line's page is in the words of the current Typer.
test-oldest: BIN := .venv-oldest/bin
test-oldest: .venv-oldest/installed
	$(PYTEST) -m "not slow and not hub and not exhaustive" \
		-W ignore::DeprecationWarning -W "ignore:Please use the new API settings" \
		--deselect tests/system/test_docs.py::test_the_cli_page_is_current

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv-peers/installed: bench/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet --requirement bench/peers.txt
	touch $@

bench: install .venv-peers/installed
	$(BIN)/python bench/capture.py
	$(BIN)/python bench/texts.py
	$(BIN)/python bench/generation.py
	$(BIN)/python bench/host.py
	$(BIN)/python bench/extending.py
	$(BIN)/python bench/importing.py .
	$(BIN)/python bench/memory.py
	$(BIN)/python bench/battery.py
	$(BIN)/python bench/geometry.py
	$(BIN)/python bench/residual_sweep.py
	$(BIN)/python bench/circuits.py
	$(BIN)/python bench/interventions.py
	$(BIN)/python bench/probe_scaling.py
	$(BIN)/python bench/token_probe.py fcdb-bench-tokens
	$(BIN)/python bench/plain.py
	$(BIN)/python bench/predictions.py
	$(BIN)/python bench/monitor.py
	$(BIN)/python bench/explorer.py million fcdb-bench-million
	$(BIN)/python bench/large.py smollm2-360m-instruct

bench-quick: install .venv-peers/installed
	$(BIN)/python bench/capture.py --repeats 1 --answers one-word --against transformers
	$(BIN)/python bench/texts.py --repeats 1
	$(BIN)/python bench/host.py --repeats 1
	$(BIN)/python bench/battery.py

# With BIN=FOLDER, it uses the Python in that folder and installs nothing. DISK is a folder on the
# disk to measure. Only the files that have CUDA tests are imported, so fewer packages are needed.
DISK ?= .
OFFLINE_PYTHON = HF_HUB_OFFLINE=1 PYTHONPATH="$(CURDIR)/src" $(BIN)/python
gpu-check: $(if $(filter file,$(origin BIN)),install)
	@$(OFFLINE_PYTHON) -c "import sys, torch; \
		sys.exit(0 if torch.cuda.is_available() else 'torch finds no CUDA device, so nothing was checked.')"
	OMP_NUM_THREADS=1 $(OFFLINE_PYTHON) -m pytest -m cuda $$(grep -rl --include='test_*.py' 'mark\.cuda' tests)
	$(OFFLINE_PYTHON) bench/gpu.py --folder "$(DISK)"
