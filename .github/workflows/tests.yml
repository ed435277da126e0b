name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  cpu:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", session: tests }
          - { python: "3.13", session: tests }
          - { python: "3.11", session: lowest }
          - { python: "3.13", session: newest }
          - { python: "3.12", session: numba_cuda }
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: pip install nox
      - run: sudo apt-get update && sudo apt-get install -y graphviz
      - run: nox -s ${{ matrix.session }}

  platforms:
    runs-on: ${{ matrix.os }}
    strategy:
      fail-fast: false
      matrix:
        os: [windows-latest, macos-latest, ubuntu-24.04-arm]
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install nox
      - run: nox -s torch_free
