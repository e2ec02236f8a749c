#!/usr/bin/env bash
# Installs the committed project outside the checkout, from a wheel and from a git URL.
# Usage: tests/install.sh PYTHON, where that Python has PyTorch to lend.
set -euo pipefail
checkout=$(git rev-parse --show-toplevel)
python=$(realpath --no-symlinks "$1")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"$python" -m pip wheel --quiet --no-deps "$checkout"
wheel=$(echo "$work"/*.whl)
packages='import sysconfig; print(sysconfig.get_path("purelib"))'

for source in "$wheel" "git+file://$checkout"; do
    rm -rf full && "$python" -m venv full
    full/bin/pip install --quiet --no-deps "$source"
    "$python" -c "$packages" > "$(full/bin/python -c "$packages")/dependencies.pth"
    full/bin/python -c "import yolo_deploy; assert yolo_deploy.__file__.startswith('$work')"
    full/bin/yolo-deploy export -o model.onnx
    full/bin/yolo-deploy bench --seconds 1
done

"$python" -m venv lean
lean/bin/pip install --quiet "${wheel}[cpu]"
lean/bin/python - "$("$python" -c 'import skimage; print(skimage.data_dir)')/chelsea.png" <<'END'
import importlib.util, sys, yolo_deploy
assert not importlib.util.find_spec("torch")
assert yolo_deploy.load("model.onnx").predict(sys.argv[1]).class_name[0] == "cat"
END
