from yolo_deploy.passes.int8.quantize import int8_attempts as int8_attempts  # SHIM
