# This file is always read from the base branch, so a pull request cannot change what it does.
# `label` and `relabel` can write: they run the base branch's code and read the pull request's commits as data.
# `card` runs the pull request's code, and can only read.
name: gpu

on:
  pull_request_target:
    types: [opened, reopened, synchronize, edited, labeled]

permissions: {}

jobs:
  label:
    if: github.event.action != 'labeled' || github.event.label.name == 'run-gpu'
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: read
      pull-requests: write
      statuses: write
    outputs:
      gates: ${{ steps.label.outputs.gates }}
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - id: label
        uses: ./.github/actions/label

  card:
    needs: label
    if: needs.label.outputs.gates != '' && vars.GPU_RUNNER == 'true'
    runs-on: [self-hosted, gpu]
    timeout-minutes: 120
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v4
        with:
          ref: ${{ github.event.pull_request.head.sha }}
          persist-credentials: false
      - name: Run the gates
        env:
          GATES: ${{ needs.label.outputs.gates }}
          RESULTS: ${{ runner.temp }}/results
        run: |
          read -ra gates <<<"$GATES"
          tools/just gate-gpu-qwen35moe-mtp "${gates[@]}" --wait 1800 \
            --evidence "$RESULTS" --junit "$RESULTS/junit.xml" --html "$RESULTS/report.html"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: gpu-results
          path: ${{ runner.temp }}/results
          if-no-files-found: error
          overwrite: true

  relabel:
    needs: card
    if: ${{ !cancelled() && needs.card.result != 'skipped' }}
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: read
      pull-requests: write
      statuses: write
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/download-artifact@v4
        with:
          name: gpu-results
          path: ${{ runner.temp }}/results
      - uses: ./.github/actions/label
        with:
          records: ${{ runner.temp }}/results
