# Each night: build the pinned routes from today's model, and race them against the pinned engines.
# No pull request starts this, since it would run a stranger's code on your own machine.
name: Replay on a GPU

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: gpu # A race needs the GPU to itself.

jobs:
  replay:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          lfs: true
          persist-credentials: false
      - uses: ./.github/actions/setup
        with:
          repository: ${{ vars.PYTEST_GPT_REPOSITORY }}
          ref: ${{ vars.PYTEST_GPT_REF }}
          requirements: gpu/requirements.txt
      - uses: ./.pytest-gpt
        with:
          mode: replay
          extras: tensorrt,torch
          require: tensorrt
          args: gpu --trt-strict
