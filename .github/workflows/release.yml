name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    runs-on: ubuntu-24.04
    container: debian:12
    timeout-minutes: 90
    strategy:
      matrix:
        torch: ["2.11", "2.12", "2.13", "2.14", "2.15", "2.16"]
    env:
      XDG_CACHE_HOME: /cache
      TORCH: ${{ matrix.torch }}
    steps:
      - name: Install what ./run expects
        run: |
          apt-get update --quiet
          apt-get install --quiet --yes --no-install-recommends ca-certificates curl git
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Build the wheel, and test it in a new environment
        run: |
          SHARDTUNE_TEST_INSTALL=$(./run wheel "$TORCH")
          export SHARDTUNE_TEST_INSTALL
          SHARDTUNE_TEST_ALL=1 ./run test tests/install/test_wheel.py
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-torch-${{ matrix.torch }}
          path: build/wheel/*.whl
          if-no-files-found: error

  draft:
    if: startsWith(github.ref, 'refs/tags/')
    needs: wheel
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - name: Attach the wheels to a draft of the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --draft --verify-tag ./*.whl
