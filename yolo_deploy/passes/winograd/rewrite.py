from yolo_deploy.passes.winograd import with_winograd as with_winograd  # SHIM
