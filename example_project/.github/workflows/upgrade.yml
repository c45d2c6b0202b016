# On a dependency bot's pull request: race the new runtime against the pinned one, and add the new pins with a comment.
# The job that runs the project's code and the new packages can write nothing, and the job that can write runs none of it.
name: Race an upgrade

on:
  pull_request:

permissions:
  contents: read

concurrency:
  group: upgrade-${{ github.ref }}
  cancel-in-progress: true

jobs:
  race:
    if: ${{ contains(fromJSON('["dependabot[bot]", "renovate[bot]"]'), github.event.pull_request.user.login) }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          ref: ${{ github.event.pull_request.head.sha }}
          lfs: true
          persist-credentials: false
      - uses: ./.github/actions/setup
        with:
          repository: ${{ vars.PYTEST_GPT_REPOSITORY }}
          ref: ${{ vars.PYTEST_GPT_REF }}
      - uses: ./.pytest-gpt
        with:
          mode: update
          args: --trt-replay
          pinned-python: auto
          require: onnxruntime
      - name: Describe the new pins
        run: |
          mkdir "$RUNNER_TEMP/proposal"
          pytest-gpt diff HEAD --markdown > "$RUNNER_TEMP/proposal/body.md"
          cp -R trt_pins "$RUNNER_TEMP/proposal/"
      - uses: actions/upload-artifact@v6
        with:
          name: proposal
          path: ${{ runner.temp }}/proposal
          retention-days: 1

  add:
    needs: race
    runs-on: ubuntu-latest
    timeout-minutes: 15
    permissions:
      contents: write
      pull-requests: write
    steps:
      - uses: actions/checkout@v5
        with:
          ref: ${{ github.event.pull_request.head.sha }}
          lfs: true
          persist-credentials: true # For the push.
      - uses: actions/download-artifact@v7
        with:
          name: proposal
          path: ${{ runner.temp }}/proposal
      - name: Add the pins to the pull request
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          cp -R "$RUNNER_TEMP/proposal/trt_pins" .
          git add trt_pins
          if git diff --cached --quiet; then
            exit 0
          fi
          git -c user.name='github-actions[bot]' -c user.email='41898282+github-actions[bot]@users.noreply.github.com' \
            commit -m "Pin the engines under the new runtime"
          git push origin "HEAD:refs/heads/$GITHUB_HEAD_REF"
          gh pr comment "$GITHUB_HEAD_REF" --body-file "$RUNNER_TEMP/proposal/body.md"
