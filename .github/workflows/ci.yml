name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:
  workflow_call:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    # The heavy tests take Chromium and Prometheus from Debian.
    container:
      image: debian:12
      options: --init
    timeout-minutes: 90
    steps:
      - run: apt-get update && apt-get install --yes --no-install-recommends ca-certificates cmake curl g++ git make python3-dev python3-venv
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - uses: actions/cache@v4
        with:
          path: ~/.cache/fitserve/engine
          key: engine-${{ hashFiles('pyproject.toml', 'scripts/install-engine') }}
          restore-keys: engine-
      - uses: actions/cache@v4
        with:
          path: ~/.cache/fitserve-tests/cuda-*
          key: cuda-${{ hashFiles('pyproject.toml', 'tests/rig/cuda.py') }}
      - run: .ci/run

  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 360
    strategy:
      fail-fast: false
      matrix:
        # CUDA is by far the longest compile, so it waits for a release or a run by hand.
        variant: ${{ fromJSON(github.event_name == 'workflow_dispatch' && '["cpu", "vulkan", "cuda"]' || '["cpu", "vulkan"]') }}
    env:
      VARIANT: ${{ matrix.variant }}
    steps:
      - uses: actions/checkout@v4
      - run: docker build --build-arg VARIANT --tag "fitserve:$VARIANT" .
      - name: Serve the default model from a read-only container
        if: matrix.variant != 'cuda' # its engine needs NVIDIA's driver to start
        run: |
          docker run --detach --name fitserve --read-only --tmpfs /tmp --cap-drop ALL --publish 127.0.0.1:8080:8080 "fitserve:$VARIANT"
          trap 'docker logs fitserve' EXIT
          curl --fail --silent --retry 60 --retry-delay 5 --retry-all-errors http://127.0.0.1:8080/readyz
          python3 charts/fitserve/files/ask_server.py http://127.0.0.1:8080

  chart:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: azure/setup-helm@v4
      - run: helm lint --strict charts/fitserve
      - run: helm package charts/fitserve --destination dist
      - uses: actions/upload-artifact@v4
        with:
          name: chart
          path: dist/*.tgz
