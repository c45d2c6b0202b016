name: Set up
description: Install Python and this project's requirements, and put pytest-gpt's action in .pytest-gpt/.

inputs:
  repository:
    description: The repository of pytest-gpt, as owner/name
    required: true
  ref:
    description: Its commit or tag
    required: true
  requirements:
    description: This project's requirements, which should lock the runtime's version
    default: requirements.txt

runs:
  using: composite
  steps:
    - if: inputs.repository == '' || inputs.ref == ''
      shell: bash
      run: |
        echo "::error::Set the repository variables PYTEST_GPT_REPOSITORY (owner/name) and PYTEST_GPT_REF (a commit)."
        exit 1
    - uses: actions/checkout@v5
      with:
        repository: ${{ inputs.repository }}
        ref: ${{ inputs.ref }}
        path: .pytest-gpt
        persist-credentials: false
    - uses: actions/setup-python@v6
      with:
        python-version: "3.12"
    - shell: bash
      env:
        REQUIREMENTS: ${{ inputs.requirements }}
      run: python -m pip install -r "$REQUIREMENTS"
