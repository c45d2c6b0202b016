name: pytest-gpt
description: Run a project's engine guards, with annotations, a job summary and reports to download.

inputs:
  mode:
    description: check, replay, tune, update (pin what is missing or stale) or retune (search again and pin)
    default: check
  args:
    description: More arguments for pytest, such as paths or -k "a or b". Quotes group words; nothing is expanded.
    default: ""
  explain:
    description: false, to leave out the search for the layer or the operator behind each failure
    default: "true"
  require:
    description: A backend, tensorrt or onnxruntime, whose absence is a failure and not a skip
    default: ""
  store:
    description: The fsspec URL of the engines, if they are not beside the pins. Give its credentials in env.
    default: ""
  pinned-python:
    description: auto, to install each pin's own version of the runtime and race against it; or the path of a Python that has it
    default: ""
  extras:
    description: The plugin's extras to install, separated by commas, such as tensorrt,torch
    default: ""
  install:
    description: false, if the environment has the plugin already
    default: "true"
  working-directory:
    description: Where pytest starts
    default: .
  artifact:
    description: The name of the uploaded reports, which must be unique in a workflow's run. Empty for no upload.
    default: pytest-gpt-reports

outputs:
  reports:
    description: The folder with report.html, guards.json, gates.xml and junit.xml
    value: ${{ steps.guards.outputs.reports }}

runs:
  using: composite
  steps:
    - name: Install pytest-gpt
      if: inputs.install != 'false'
      shell: bash
      env:
        EXTRAS: ${{ inputs.extras }}
      run: python -m pip install "${GITHUB_ACTION_PATH}${EXTRAS:+[$EXTRAS]}"

    - name: Run the guards
      id: guards
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        MODE: ${{ inputs.mode }}
        ARGS: ${{ inputs.args }}
        EXPLAIN: ${{ inputs.explain }}
        REQUIRE: ${{ inputs.require }}
        STORE: ${{ inputs.store }}
        PINNED_PYTHON: ${{ inputs.pinned-python }}
      run: python "$GITHUB_ACTION_PATH/.github/run_guards.py"

    - name: Upload the reports
      if: ${{ !cancelled() && inputs.artifact != '' && steps.guards.outputs.reports != '' }}
      uses: actions/upload-artifact@v6
      with:
        name: ${{ inputs.artifact }}
        path: ${{ steps.guards.outputs.reports }}
