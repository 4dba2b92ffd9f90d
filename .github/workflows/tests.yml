# Everything that runs without the vendor's toolkit.
name: tests

on: [push, pull_request, workflow_dispatch]

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  # PyTorch's CPU builds. torch_npu, on the virtual card, does not load beside a CUDA build.
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  test:
    name: ${{ matrix.name }}
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - {name: All checks, python: "3.11", command: .ci/run}
          - {name: The oldest torch, python: "3.10", command: .ci/other-torch 2.7.1}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: ${{ matrix.command }}

  wheel:
    name: The wheel, without the npu backend
    runs-on: ubuntu-22.04  # The wheel needs a glibc no older than its builder's.
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Build it from the source distribution
        run: pip install build && python -m build
      - name: Run its self-test outside the checkout
        run: |
          pip install dist/*.whl
          cd "$RUNNER_TEMP"
          python -m torch_ascend_ops selftest
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist
