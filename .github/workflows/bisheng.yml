# Compiles every kernel with the vendor's compiler, in its public image. No card is needed.
name: bisheng

on: [push, pull_request, workflow_dispatch]

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  compile:
    name: CANN ${{ matrix.cann }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        cann: ["8.5.0", "9.0.0"]
    steps:
      - name: Make room for the image
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc /opt/hostedtoolcache
      - uses: actions/checkout@v4
      - name: Compile
        shell: bash  # Naming it turns pipefail on.
        env:
          IMAGE: ascendai/cann:${{ matrix.cann }}-910b-ubuntu22.04-py3.11
          BISHENG_FLAGS: ${{ vars.BISHENG_FLAGS }}
        run: >
          docker run --rm -e BISHENG_FLAGS -v "$PWD:/src:ro" -w /src "$IMAGE"
          python3 -m csrc.check_bisheng | tee -a "$GITHUB_STEP_SUMMARY"
