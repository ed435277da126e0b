name: Distributions

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  dist:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install nox
      - run: nox -s dist
      - uses: actions/upload-artifact@v7
        with:
          name: dist
          path: dist/
