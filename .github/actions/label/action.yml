name: label
description: Set a pull request's GPU labels and check. The workspace must hold the base branch.
inputs:
  records:
    description: A folder of records from the GPU runner.
    default: ""
outputs:
  gates:
    description: The gates that the GPU runner may run on this commit.
    value: ${{ steps.label.outputs.gates }}
runs:
  using: composite
  steps:
    - uses: actions/setup-python@v5
      with:
        python-version: "3.12"
    - id: label
      shell: bash
      env:
        BASE: ${{ github.event.pull_request.base.sha }}
        HEAD: ${{ github.event.pull_request.head.sha }}
        RECORDS: ${{ inputs.records }}
        GITHUB_TOKEN: ${{ github.token }}
        PYTHONPATH: .src
      run: |
        python -P -m pip install click
        git fetch --no-tags origin "$BASE" "$HEAD"
        python -P -m tapgate.tools evidence label ${RECORDS:+"$RECORDS"}
