name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  list:
    runs-on: ubuntu-24.04
    outputs:
      plugins: ${{ steps.list.outputs.plugins }}
    steps:
      - uses: actions/checkout@v4
      - id: list
        run: echo "plugins=$(jq -cn '$ARGS.positional' --args plugins/* examples/vk-*)" >>"$GITHUB_OUTPUT"

  core:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: scripts/lint
      - run: scripts/test -q -n auto tests

  other-compilers:
    runs-on: ubuntu-24.04
    container: python:3.11-bookworm
    steps:
      - uses: actions/checkout@v4
      - run: scripts/setup --dev
      - run: scripts/vendor-drivers "$RUNNER_TEMP/drivers"
      - run: scripts/run python benchmarks/vendor_compilers.py "$RUNNER_TEMP/drivers"
      - run: SPIRV_CROSS="$RUNNER_TEMP/drivers/spirv-cross" scripts/test tests/kernel/test_portability.py

  # This job has not run yet on either system.
  other-systems:
    strategy:
      fail-fast: false
      matrix:
        os: [windows-2025, macos-15]
    runs-on: ${{ matrix.os }}
    defaults:
      run:
        shell: bash -el {0}
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: vkcore
          create-args: python=3.12 pip
      - name: Install MoltenVK
        if: runner.os == 'macOS'
        run: brew install molten-vk vulkan-loader
      - name: Install lavapipe, since the runner has no GPU
        if: runner.os == 'Windows'
        run: |
          micromamba install -y -c conda-forge mesa-lavapipe libvulkan-loader
          manifest=$(cygpath -w "$(find "$CONDA_PREFIX" -name 'lvp_icd*.json' | head -1)")
          # The loader ignores VK_DRIVER_FILES for an administrator, which the runner is.
          MSYS_NO_PATHCONV=1 reg add 'HKLM\SOFTWARE\Khronos\Vulkan\Drivers' /v "$manifest" /t REG_DWORD /d 0
      - run: pip install -c scripts/constraints.txt ".[compile]" ./plugins/* -r scripts/requirements-dev.txt
      - run: vkcore devices && vkcore check
      - run: pytest -q tests/runtime tests/program tests/released
      - run: vkcore generate HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?" --max-tokens 12

  plugin:
    needs: list
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        plugin: ${{ fromJSON(needs.list.outputs.plugins) }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: scripts/test-plugin "$PLUGIN"
        env:
          PLUGIN: ${{ matrix.plugin }}
