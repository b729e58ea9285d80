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
      # nox installs with uv, which would otherwise take each package from the first index that has it.
      UV_EXTRA_INDEX_URL: ${{ vars.JAX_NIGHTLY_INDEX }}
      UV_INDEX_STRATEGY: unsafe-best-match
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: ./nox -s "upcoming(${{ matrix.defaults }})"
