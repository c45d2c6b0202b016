name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

env:
  ORT_DISABLE_TELEMETRY: "1"
  OPENVINO_TELEMETRY_OPTOUT: "1"

# The suite and the demo make guards fail on purpose. Without GITHUB_ACTIONS, those leave no annotation or summary.
jobs:
  test:
    name: Python ${{ matrix.python }}, ${{ matrix.pytest }}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.10", pytest: pytest }
          - { python: "3.11", pytest: pytest }
          - { python: "3.12", pytest: pytest<9 }
          - { python: "3.13", pytest: pytest }
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Choose pytest
        env:
          WANTED: ${{ matrix.pytest }}
        run: |
          echo "$WANTED" > "$RUNNER_TEMP/constraints.txt"
          echo "PIP_CONSTRAINT=$RUNNER_TEMP/constraints.txt" >> "$GITHUB_ENV"
      - name: Install actionlint
        run: |
          go install github.com/rhysd/actionlint/cmd/actionlint@v1.7.12
          echo "$(go env GOPATH)/bin" >> "$GITHUB_PATH"
      - run: env -u GITHUB_ACTIONS make test

  inductor:
    name: Real AOTInductor packages
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: make .venv/installed
      - run: env -u GITHUB_ACTIONS PYTEST_GPT_BUILD_PACKAGES=1 .venv/bin/python -m pytest tests/backends/test_inductor.py

  oldest:
    name: Python 3.10, the oldest dependencies, no extras
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.10"
      - run: python -m pip install -c .github/oldest.txt -e . cmarkgfm hypothesis pytest-xdist safetensors
      - run: env -u GITHUB_ACTIONS python -m pytest -n auto tests/core tests/guard tests/search tests/hooks tests/report

  lint:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make lint

  example:
    name: The action and the demo
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: python -m pip install -r example_project/requirements.txt
      - uses: ./
        with:
          mode: update
          working-directory: example_project
          args: tests/test_classifier.py
          artifact: update
      - uses: ./
        with:
          install: "false"
          working-directory: example_project
          artifact: check
      - run: env -u GITHUB_ACTIONS make demo
