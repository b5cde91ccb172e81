PYTHON := scripts/python test

.PHONY: test gpu lint format docs check-docs

test:
	@$(PYTHON) -m pytest -n 3 --dist loadfile --no-loadscope-reorder $(ARGS)

gpu:
	@$(PYTHON) -m pytest --cards -m gpu $(ARGS)
	@$(PYTHON) benchmarks/gpu.py $(BENCH)

lint:
	@$(PYTHON) -m ruff check .
	@$(PYTHON) -m ruff format --check .
	@$(PYTHON) -m mypy
	@$(PYTHON) .venv/bin/lint-imports --no-cache

format:
	@$(PYTHON) -m ruff check --fix-only .
	@$(PYTHON) -m ruff format .

docs:
	@$(PYTHON) scripts/settings_page.py

check-docs:
	@$(PYTHON) scripts/check_docs.py $(ARGS)
