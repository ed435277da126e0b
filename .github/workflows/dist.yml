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
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install nox
      - run: nox -s dist
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/
