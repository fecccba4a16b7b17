# A pull request cannot change what this file does, because workflow_run reads it from the default branch.
# `label` and `relabel` can write: they run the default branch's code and read the pull request's commits as data.
# `gpu` runs the pull request's code, and can only read. A fork's commit gets there through workflow_dispatch alone.
name: gpu

on: # zizmor: ignore[dangerous-triggers] see above; tests/tools/evidence/test_workflows.py holds the jobs to it
  workflow_run:
    workflows: [pull request]
    types: [completed]
  workflow_dispatch:
    inputs:
      pull:
        description: The pull request's number
        required: true
      commit:
        description: The commit that you have reviewed, all 40 digits
        required: true

permissions: {}

jobs:
  label:
    if: >-
      github.event_name == 'workflow_dispatch'
      || (github.event.workflow_run.event == 'pull_request' && github.event.workflow_run.conclusion == 'success')
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      actions: read
      contents: read
      pull-requests: write
      statuses: write
    outputs:
      gates: ${{ steps.label.outputs.gates }}
      commit: ${{ steps.label.outputs.commit }}
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0
          persist-credentials: false
      - id: label
        uses: ./.github/actions/label

  gpu:
    needs: label
    if: needs.label.outputs.gates != '' && vars.GPU_RUNNER == 'true'
    runs-on: [self-hosted, gpu]
    timeout-minutes: 120
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v7
        with:
          ref: ${{ needs.label.outputs.commit }}
          persist-credentials: false
      - name: Run the gates
        shell: bash
        env:
          GATES: ${{ needs.label.outputs.gates }}
          RESULTS: ${{ runner.temp }}/results
        run: |
          read -ra gates <<<"$GATES"
          tools/just gate-gpu-qwen35moe-mtp "${gates[@]}" --wait 1800 \
            --evidence "$RESULTS" --junit "$RESULTS/junit.xml" --html "$RESULTS/report.html"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: gpu-results
          path: ${{ runner.temp }}/results
          if-no-files-found: error
          overwrite: true

  relabel:
    needs: gpu
    if: ${{ !cancelled() && needs.gpu.result != 'skipped' }}
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      actions: read
      contents: read
      pull-requests: write
      statuses: write
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/download-artifact@v8
        with:
          name: gpu-results
          path: ${{ runner.temp }}/results
      - uses: ./.github/actions/label
        with:
          records: ${{ runner.temp }}/results
