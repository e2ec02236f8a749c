from yolo_deploy.verify.comparison import DecodedPhoto as Decoded  # SHIM
