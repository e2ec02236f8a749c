# The hooks use the tools in .venv, so their versions are those of constraints.txt.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^yolo_deploy/.*\.py$
        pass_filenames: false
      - id: reference
        name: the generated reference is up to date
        entry: .venv/bin/python -m manual.reference --check
        language: system
        files: ^(yolo_deploy|manual)/.*\.py$
        pass_filenames: false
