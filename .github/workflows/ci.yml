name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:
    inputs:
      accelerator:
        description: Also run the conformance suite on a self-hosted runner with this label
        type: choice
        options: [none, gpu, tpu]
        default: none

permissions:
  contents: read

jobs:
  nox:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", sessions: jax-0.10 }
          - { python: "3.12", sessions: jax-0.11 }
          - { python: "3.13", sessions: jax-0.12 }
          - { python: "3.11", sessions: lint docs demo gpt2 llama graph transcripts multihost asan }
          - { python: "3.12", sessions: "'native(address)' 'native(thread)'" }
          - { python: "3.12", sessions: compile }
          - { python: "3.13", sessions: cpu downstream build installs }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: ./nox -s ${{ matrix.sessions }}

  accelerator:
    if: github.event_name == 'workflow_dispatch' && inputs.accelerator != 'none'
    runs-on: [self-hosted, "${{ inputs.accelerator }}"]
    steps:
      - uses: actions/checkout@v4
      - run: ./nox -s ${{ inputs.accelerator }}
