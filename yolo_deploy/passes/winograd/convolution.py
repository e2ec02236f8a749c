from yolo_deploy.passes.winograd import Tiling as Tiling  # SHIM
