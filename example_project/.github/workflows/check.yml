# On a pull request: the pins are fresh and whole, their engines are accurate, and no guard got weaker.
name: Check the pins

on:
  pull_request:
    types: [opened, synchronize, reopened, labeled, unlabeled]

permissions:
  contents: read

concurrency:
  group: check-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 2 # The merge commit, and the base as its first parent.
          lfs: true
          persist-credentials: false
      - uses: ./.github/actions/setup
        with:
          repository: ${{ vars.PYTEST_GPT_REPOSITORY }}
          ref: ${{ vars.PYTEST_GPT_REF }}
      - uses: ./.pytest-gpt
        with:
          require: onnxruntime
      - name: Verify every pin's files
        if: ${{ !cancelled() }}
        run: pytest-gpt verify
      - name: Refuse a weaker guard or a deleted pin, unless the pull request has the label weaker-guard
        if: ${{ !cancelled() }}
        continue-on-error: ${{ contains(github.event.pull_request.labels.*.name, 'weaker-guard') }}
        shell: bash
        run: pytest-gpt diff HEAD^1 --markdown | tee -a "$GITHUB_STEP_SUMMARY"
