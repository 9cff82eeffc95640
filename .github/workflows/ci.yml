name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.13"]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Install what the sandbox's tests need
        run: |
          sudo apt-get update -qq
          sudo apt-get install -y -qq bubblewrap strace
          # Ubuntu otherwise denies bubblewrap its user namespace, and those tests would be skipped.
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/run

  macos:
    runs-on: macos-15
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: make demo
      # Much of the rest of the suite tests Linux's sandboxes and its recording of writes.
      - run: make test TESTS="tests/test_macos.py tests/events tests/sandbox/patches tests/runtime/providers"
