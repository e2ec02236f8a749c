from yolo_deploy.backends.table import runs as runs  # SHIM
