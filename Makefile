# Every target sets up .venv first if it has to.
PYTHON ?= python3
KAGGLE_PYTHON ?= python3.13
OLDEST_PYTHON ?= python3.11
BIN := .venv/bin
KAGGLE := .rehearsal/kaggle
READY := .venv/ready
FLOORS := .rehearsal/floors

.PHONY: submit lab test test-notebooks test-floors gpu-check lint notebooks rehearse benchmark weights weights-rna

# make submit [DATA=folder] [WEIGHTS=file-or-folder]. Without DATA: found, or else simulated.
export DATA WEIGHTS BUNDLE GEOMETRY START
CHOICES := $${DATA:+--data "$$DATA"} $${WEIGHTS:+--weights "$$WEIGHTS"}
submit: $(READY)
	@$(BIN)/kit submit $(CHOICES) --out submission/submission.csv
	@if [ -z "$$DATA" ] || [ -d "$$DATA/train" ]; then $(BIN)/kit evaluate $(CHOICES) --events 10000; fi

# JupyterLab on the lessons. Saving a notebook also saves its script.
lab: .venv/lab
	$(BIN)/jupytext --quiet --sync notebooks/*.py
	JUPYTER_PREFER_ENV_PATH=1 $(BIN)/jupyter-lab $(OPTIONS) --LabApp.default_url=/lab/tree/notebooks/01_line_fit.ipynb

test: $(READY)
	$(BIN)/pytest -q

test-notebooks: $(READY)
	$(BIN)/pytest -q -m notebooks

# The tests, on the oldest versions that pyproject.toml allows.
test-floors: $(FLOORS)/ready
	$(FLOORS)/bin/python -m pytest -q

# Tests, benchmarks and a short training on the GPU, into one report. On Kaggle or Colab, use the
# Python that is there: python scripts/gpu_check.py
gpu-check: $(READY)
	$(BIN)/python scripts/gpu_check.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Rebuild the executed notebooks from their scripts; ONLY="01 06" for some.
notebooks: $(READY)
	$(BIN)/python scripts/notebooks.py $(ONLY)

# Run a bundle as Kaggle would, then the tests on Kaggle's versions. BUNDLE=folder for your own.
rehearse: $(READY) $(KAGGLE)/ready
	$(BIN)/python scripts/rehearse.py $(KAGGLE)/bin/python $${BUNDLE:+"$$BUNDLE"}
	PYTHONPATH=$(CURDIR):$(CURDIR)/$(KAGGLE)/extra $(KAGGLE)/bin/python -m pytest -q

benchmark: $(READY)
	$(BIN)/python -m benchmarks $(ONLY)

# Train the shipped weights again, into runs/shipped. It resumes if it is interrupted.
# GEOMETRY=sensor_geometry.csv names the surveyed geometry, and START=FILE a model to go on from.
weights: $(READY)
	$(BIN)/python scripts/train_shipped.py runs/shipped $${START:+"$$START"}

weights-rna: $(READY)
	$(BIN)/python scripts/train_rna.py runs/shipped-rna

$(READY): requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements.txt
	$(BIN)/pip install -q --no-deps -e .
	@touch $@

.venv/lab: $(READY)
	$(BIN)/pip install -q jupyterlab==4.7.0 ipywidgets==8.1.9
	@touch $@

$(FLOORS)/ready: pyproject.toml
	$(OLDEST_PYTHON) -m venv --clear $(FLOORS)
	sed -n 's/^    "\(.*\)>=\([0-9.]*\).*/\1==\2/p' $< > $(FLOORS)/floors.txt
	$(FLOORS)/bin/pip install -q -r $(FLOORS)/floors.txt pytest hatchling nbclient
	$(FLOORS)/bin/pip install -q --no-deps -e .
	@touch $@

$(KAGGLE)/ready: scripts/kaggle-requirements.txt
	$(KAGGLE_PYTHON) -m venv $(KAGGLE)
	$(KAGGLE)/bin/pip install -q -r $<
	$(KAGGLE)/bin/pip install -q --no-deps --upgrade --target $(KAGGLE)/extra torch-geometric
	@touch $@
