PYTHON := scripts/python test

.PHONY: test lint format

test:
	@$(PYTHON) -m pytest -n 2 --dist loadfile $(ARGS)

lint:
	@$(PYTHON) -m ruff check .
	@$(PYTHON) -m ruff format --check .
	@$(PYTHON) -m mypy
	@$(PYTHON) .venv/bin/lint-imports --no-cache

format:
	@$(PYTHON) -m ruff check --fix-only .
	@$(PYTHON) -m ruff format .
