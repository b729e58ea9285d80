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
          # A wheel with compiled code fits only this runner, so that package ships as source.
          rm -f dist/*-linux_*.whl
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist

  publish:
    needs: build
    runs-on: ubuntu-latest
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1
