from yolo_deploy.images.preprocess import place as place  # SHIM
