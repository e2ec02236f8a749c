from yolo_deploy.passes.fp16 import overflowing as overflowing  # SHIM
from yolo_deploy.passes.fp16 import underflowing as underflowing  # SHIM
