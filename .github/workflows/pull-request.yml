# This workflow only tells gpu.yml that a pull request has changed. A fork can edit it, so nothing that it makes is read.
name: pull request

on:
  pull_request:
    types: [opened, reopened, synchronize, edited]

permissions: {}

jobs:
  changed:
    if: github.event.action != 'edited' || github.event.changes.base
    runs-on: ubuntu-latest
    steps:
      - run: "true"
