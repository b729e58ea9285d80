name: Upcoming JAX

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  upcoming:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        defaults: [today, flags]
    env:
      # JAX's nightly builds have an index of their own. Set this repository variable to use it.
      PIP_EXTRA_INDEX_URL: ${{ vars.JAX_NIGHTLY_INDEX }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: ./nox -s "upcoming(${{ matrix.defaults }})"
