name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1" # so that a new release of a dependency is noticed without a commit

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    name: make ${{ matrix.targets }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    # A new release of a dependency should be seen, but should not block an unrelated change.
    continue-on-error: ${{ matrix.targets == 'test-newest' && github.event_name != 'schedule' }}
    strategy:
      fail-fast: false
      matrix:
        targets:
          - lint lint-workflows docs
          - test test-node
          - demo test-install
          - test-scale
          - test-lowest
          - test-newest
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          # The newest releases of some packages, such as NumPy, no longer install on 3.11.
          python-version: ${{ matrix.targets == 'test-newest' && '3.13' || '3.11' }}
      - uses: actions/setup-node@v5
        with:
          node-version: "22"
      - uses: mamba-org/setup-micromamba@v2
        if: contains(matrix.targets, 'lint-workflows')
      - name: Allow the network namespace in which Triton and Ray start
        if: matrix.targets == 'test-scale'
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: make ${{ matrix.targets }}
        env:
          PIP_NO_CACHE_DIR: "1" # PyTorch and TensorRT fill most of the disk
