name: Publish

on:
  workflow_dispatch:
    inputs:
      tag:
        description: The tag of one package, such as hijax-qarray-v0.1.0
        required: true

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-latest
    env:
      TAG: ${{ inputs.tag }}
    steps:
      - uses: actions/checkout@v4
        with:
          ref: refs/tags/${{ inputs.tag }}
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Build the package, whose version must be the tag's
        run: |
          package="${TAG%-v*}"
          ./nox -s build -- "$package"
          test -f "dist/${package//-/_}-${TAG##*-v}.tar.gz"
          # The kernels' wheels come from the next job, which builds them for older systems too.
          rm -f dist/*linux*.whl
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist

  kernels:
    if: startsWith(inputs.tag, 'hijax-qarray-cpu-v')
    strategy:
      matrix:
        runner: [ubuntu-latest, ubuntu-24.04-arm, macos-latest]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
        with:
          ref: refs/tags/${{ inputs.tag }}
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install 'cibuildwheel>=3' && cibuildwheel packages/hijax-qarray-cpu --output-dir dist
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.runner }}
          path: dist

  publish:
    needs: [build, kernels]
    if: ${{ !failure() && !cancelled() }}
    runs-on: ubuntu-latest
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          pattern: dist*
          merge-multiple: true
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1
