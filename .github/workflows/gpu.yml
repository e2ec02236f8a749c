name: GPU check

# Only by hand, so that a stranger's pull request never runs on the self-hosted machine.
on:
  workflow_dispatch:
    inputs:
      extra:
        description: The extra that suits the machine's driver
        type: choice
        options: [gpu, gpu-cu12]

permissions:
  contents: read

jobs:
  gpu-check:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Install
        env:
          EXTRA: ${{ inputs.extra }}
        run: |
          python3 -m venv .venv-gpu
          if [ "$EXTRA" = gpu-cu12 ]; then .venv-gpu/bin/pip install "torch<2.11"; fi
          .venv-gpu/bin/pip install --editable ".[export,$EXTRA]" pytest scikit-image
      - run: make gpu-check PYTHON=.venv-gpu/bin/python
