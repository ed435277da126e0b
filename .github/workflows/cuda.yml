name: CUDA

# Not on pull requests: they would run a stranger's code on a self-hosted machine.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  cuda:
    # Without a runner the job would stay queued. Set this repository variable once there is one.
    if: vars.HAS_GPU_RUNNER == 'true'
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install nox
      - run: nox -s cuda
