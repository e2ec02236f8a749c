from yolo_deploy.passes.layers import Array as Array  # SHIM
