from yolo_deploy.passes.int8.calibrate import FOR_CPU as FOR_CPU  # SHIM
from yolo_deploy.passes.int8.calibrate import FOR_TENSORRT as FOR_TENSORRT  # SHIM
