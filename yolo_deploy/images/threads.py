from yolo_deploy.images.preprocess import Threads as Threads  # SHIM
