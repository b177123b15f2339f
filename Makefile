PYTHON ?= python3
EXTRAS ?= dev
BIN := .venv/bin

.PHONY: demo test soak lint docs

demo: .venv/installed
	$(BIN)/lymph-dicom demo

test: .venv/installed-$(EXTRAS)
	$(BIN)/pytest --numprocesses=3 --dist=loadfile

# The kill, load and size tests at their full counts.
soak: .venv/installed-$(EXTRAS)
	LYMPH_DICOM_TEST_SOAK=1 $(BIN)/pytest --timeout=3600

lint: .venv/installed-$(EXTRAS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/python docs/reference/generate.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/installed-%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$*]'
	touch $@
