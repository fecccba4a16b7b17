name: label
description: Set a pull request's GPU labels and check. The workspace must hold the default branch.
inputs:
  records:
    description: A folder of records from the GPU runner.
    default: ""
outputs:
  gates:
    description: The gates that the GPU runner may run.
    value: ${{ steps.label.outputs.gates }}
  commit:
    description: The commit to run them on.
    value: ${{ steps.label.outputs.commit }}
runs:
  using: composite
  steps:
    - uses: actions/setup-python@v7
      with:
        python-version: "3.12"
    - id: label
      shell: bash
      env:
        RECORDS: ${{ inputs.records }}
        GITHUB_TOKEN: ${{ github.token }}
        PYTHONPATH: .src
      run: |
        python -P -m pip install click
        gh auth setup-git # a private repository needs the token to fetch the commit
        python -P -m tapgate.tools evidence label ${RECORDS:+"$RECORDS"}
