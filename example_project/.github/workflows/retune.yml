# On request: search again, and open a pull request with the new pins.
# The job that runs the project's code can write nothing, and the job that can write runs none of it.
name: Tune again

on:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: retune

jobs:
  tune:
    runs-on: ubuntu-latest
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
      - uses: ./.pytest-gpt
        with:
          mode: retune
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

  propose:
    needs: tune
    runs-on: ubuntu-latest
    timeout-minutes: 15
    permissions:
      contents: write
      pull-requests: write
    steps:
      - uses: actions/checkout@v5
        with:
          lfs: true
          persist-credentials: true # For the push.
      - uses: actions/download-artifact@v7
        with:
          name: proposal
          path: ${{ runner.temp }}/proposal
      - name: Open a pull request
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          cp -R "$RUNNER_TEMP/proposal/trt_pins" .
          git add trt_pins
          if git diff --cached --quiet; then
            echo "No pin changed." >> "$GITHUB_STEP_SUMMARY"
            exit 0
          fi
          branch="retune/$GITHUB_RUN_ID-$GITHUB_RUN_ATTEMPT"
          git switch -c "$branch"
          git -c user.name='github-actions[bot]' -c user.email='41898282+github-actions[bot]@users.noreply.github.com' \
            commit -m "Tune the engines again"
          git push origin "$branch"
          gh pr create --base "$GITHUB_REF_NAME" --head "$branch" --title "Tune the engines again" \
            --body-file "$RUNNER_TEMP/proposal/body.md"
