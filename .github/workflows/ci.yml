name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    name: Python ${{ matrix.python }}, ${{ matrix.torch }}
    runs-on: ubuntu-latest
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        include:
          - {python: "3.15", torch: "torch==2.16.0"}
          - {python: "3.x", torch: "torch"}
    env:
      PIP_CONSTRAINT: ${{ github.workspace }}/constraints.txt
      PIP_NO_CACHE_DIR: "1"  # torch's wheels would fill the runner's disk
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: echo '${{ matrix.torch }}' > "$PIP_CONSTRAINT"
      - run: .ci/run
