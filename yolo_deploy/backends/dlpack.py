from yolo_deploy.backends.gpu_frames import GpuFrame as GpuFrame  # SHIM
from yolo_deploy.backends.gpu_frames import borrow as borrow  # SHIM
from yolo_deploy.backends.gpu_frames import is_tensor as is_tensor  # SHIM
from yolo_deploy.backends.gpu_frames import read_rgb as read_rgb  # SHIM
from yolo_deploy.backends.gpu_frames import snapshot as snapshot  # SHIM
