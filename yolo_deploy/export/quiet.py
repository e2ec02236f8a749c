from yolo_deploy.export.trace import quiet as quiet  # SHIM
