"""No command and no Runner opens a network connection.

Native code reports usage too, out of sight of Python's hooks. So the kernel is told to kill the
process as soon as it asks for an internet socket.
"""

import ctypes
import errno
import os
import platform
import signal
import socket
import struct
import subprocess
import sys

import pytest

SOCKET_CALL = {"x86_64": 41, "aarch64": 198}.get(platform.machine())
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux" or not SOCKET_CALL, reason="needs seccomp"),
]

LOAD, IF_EQUAL, RETURN = 0x20, 0x15, 0x06
KILL, FAIL, ALLOW = 0x8000_0000, 0x0005_0000, 0x7FFF_0000
NO_NEW_PRIVILEGES, SECCOMP, FILTER = 38, 22, 2


def forbid_sockets():
    rules = [
        (LOAD, 0, 0, 0),  # the system call
        (IF_EQUAL, 0, 5, SOCKET_CALL),
        (LOAD, 0, 0, 16),  # its first argument
        (IF_EQUAL, 0, 1, socket.AF_INET),
        (RETURN, 0, 0, KILL),
        (IF_EQUAL, 0, 1, socket.AF_INET6),
        (RETURN, 0, 0, FAIL | errno.EAFNOSUPPORT),  # libraries probe for IPv6 on import
        (RETURN, 0, 0, ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    prctl = ctypes.CDLL(None).prctl
    assert prctl(NO_NEW_PRIVILEGES, 1, 0, 0, 0) == 0
    assert prctl(SECCOMP, FILTER, struct.pack("HP", len(rules), ctypes.addressof(code))) == 0


def run_confined(program, folder):
    # Libraries hold their reports back under CI, and the product must not lean on that.
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder)}
    return subprocess.run(
        [sys.executable, "-c", program],
        cwd=folder,
        env=environment,
        preexec_fn=forbid_sockets,
        capture_output=True,
        text=True,
    )


def test_the_trap_springs(tmp_path):
    assert run_confined("import socket; socket.socket()", tmp_path).returncode == -signal.SIGSYS


def test_every_command_stays_offline(tmp_path, scenes, photos, swatch_onnx):
    (tmp_path / "swatches.onnx").symlink_to(swatch_onnx)
    (tmp_path / "voc").symlink_to(scenes)
    (tmp_path / "cat.png").symlink_to(photos["cat"])
    program = """
import sys
from yolo_deploy.cli.app import run

for command in [
    "export",
    "export swatches.onnx -o m.engine",
    "export swatches.onnx -o q.onnx --precision int8 --images voc",
    "optimize swatches.onnx -o fast.onnx",
    "verify voc-mobilenetv4.onnx --against voc-mobilenetv4.onnx --runtime openvino",
    "predict voc-mobilenetv4.onnx cat.png --save out",
    "bench voc-mobilenetv4.onnx --runtime onnxruntime,openvino --seconds 0 --plot b.png",
    "compare swatches.onnx q.onnx --data voc --seconds 0 --max-slowdown inf --report r.html",
    "train --data voc -o t.safetensors --backbone test_resnet --no-pretrained --epochs 1",
    "eval t.safetensors --data voc",
    "identify t.safetensors --data voc --max-images 2",
    "triton voc-mobilenetv4.onnx -o repository",
    "inspect m.engine",
    "doctor",
]:
    try:
        run(command.split())
    except SystemExit as ending:
        assert not ending.code or "identify" in command, command
assert sys.modules["openvino_telemetry"] is None
"""
    result = run_confined(program, tmp_path)
    assert result.returncode == 0, result.stderr
    assert "exports the bundled model" in result.stderr
