# Each target first makes .venv. A torch that PYTHON already has is reused; otherwise TORCH is installed.
PYTHON ?= python3
TORCH ?= torch==2.13.0
RUN := .venv/bin/python

.PHONY: demo test lint

demo: .venv/installed
	$(RUN) -m torch.distributed.run --standalone train.py --method gainlora_olora
	$(RUN) eval.py ckpt/

test: .venv/installed-for-tests
	$(RUN) -m pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: .venv/installed-for-tests
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

# A .pth file, since --system-site-packages does not see a torch in another virtual environment.
.venv/installed: setup.py
	$(PYTHON) -m venv .venv
	$(PYTHON) -c "import importlib.util as u; s = u.find_spec('torch'); print(s.origin.rsplit('/', 2)[0] if s else '')" \
		> "$$($(RUN) -c 'import site; print(site.getsitepackages()[0])')/outer-torch.pth"
	$(RUN) -c "import importlib.util as u; exit(not u.find_spec('torch'))" || $(RUN) -m pip install --quiet '$(TORCH)'
	$(RUN) -m pip install --quiet --editable .
	touch $@

.venv/installed-for-tests: .venv/installed
	$(RUN) -m pip install --quiet --editable '.[test]'
	touch $@
