PYTHON ?= python3
export ORT_DISABLE_TELEMETRY ?= 1
export OPENVINO_TELEMETRY_OPTOUT ?= 1

.PHONY: demo minilm test lint

demo: .venv-demo/installed
	.venv-demo/bin/python example_project/demo.py

minilm: .venv-demo/installed
	.venv-demo/bin/python -m pip install -q huggingface_hub tokenizers
	cd example_project && ../.venv-demo/bin/python -m pytest pretrained/test_minilm.py -v --trt-update --trt-update-in-ci
	cd example_project && ../.venv-demo/bin/python -m pytest pretrained/test_minilm.py

# The tests start hundreds of processes, which may not be allowed to write bytecode themselves.
test: .venv/installed
	.venv/bin/python -m compileall -q pytest_gpt
	.venv/bin/python -m pytest -n auto --maxprocesses 4

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

.venv-demo/installed: pyproject.toml example_project/requirements.txt
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/python -m pip install -q -e . -r example_project/requirements.txt
	touch $@

.venv/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install -q -e . -r requirements-dev.txt
	# Without its dependencies, since one of them is only there to send telemetry.
	.venv/bin/python -m pip install -q --no-deps "openvino; python_version >= '3.11'"
	touch $@
