"""The programs in export/ and runtimes/ that users copy, and the README's own examples."""

import re
import runpy
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor

import cv2
import torch
from fastapi.testclient import TestClient

import yolo_deploy
from tests.helpers import ROOT
from tests.swatches import NAMES, lit_cells, scene


def test_custom_module(cli, tmp_path):
    recipe = runpy.run_path(ROOT / "export" / "custom_module.py")
    torch.save(recipe["Pets"]().state_dict(), weights := tmp_path / "w.pt")
    recipe["main"](tmp_path / "m.onnx", weights)
    spec = yolo_deploy.load(tmp_path / "m.onnx").spec
    assert (spec.names, spec.grid, spec.dialect.boxes) == (("cat", "dog"), 5, 3)
    flags = "--model", ROOT / "export/custom_module.py:Pets", "--dialect", ROOT / "export/pets.toml"
    cli("verify", tmp_path / "m.onnx", "--against", weights, *flags)


def test_camera_loop(swatch_onnx, tmp_path, capsys):
    writer = cv2.VideoWriter(
        video := str(tmp_path / "v.avi"), cv2.VideoWriter.fourcc(*"FFV1"), 9, (32, 32)
    )
    for seed in (0, 3, 6):
        writer.write(scene(seed)[..., ::-1].copy())
    writer.release()
    runpy.run_path(ROOT / "runtimes" / "camera_loop.py")["main"](swatch_onnx, video)
    assert capsys.readouterr().out.splitlines() == [
        f"{n} <Detections: 1 {NAMES[lit_cells(3 * n)[0][2]]} in 32x32>" for n in range(3)
    ]


def test_fastapi_service(swatch_onnx, monkeypatch):
    monkeypatch.setenv("MODEL", str(swatch_onnx))
    with TestClient(runpy.run_path(ROOT / "runtimes" / "fastapi_service.py")["app"]) as client:

        def ask(seed, query=""):
            png = cv2.imencode(".png", scene(seed)[..., ::-1])[1].tobytes()
            return client.post(f"/detect{query}", content=png)

        with ThreadPoolExecutor(8) as pool:
            for seed, answer in enumerate(pool.map(ask, range(32))):
                assert answer.json()["class_id"] == [cell[2] for cell in lit_cells(seed)]
        assert "conf must be" in ask(0, "?conf=7").json()["detail"]
        assert client.post("/detect", content=b"junk").status_code == 422


def test_the_readmes_commands_and_python(cli, standin, photos, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    readme = (ROOT / "README.md").read_text("utf-8")
    shutil.copy(photos["person"], "photo.jpg")
    shutil.copy(yolo_deploy.BUNDLED, "weights.safetensors")
    commands = re.findall(r"^yolo-deploy (.*)", readme, re.M)
    assert len(commands) >= 4
    for command in commands:
        cli(*shlex.split(command, comments=True))
    exec(re.search(r"```python\n(.*?)```", readme, re.S)[1], {})
    assert "person" in capsys.readouterr().out
