from yolo_deploy.backends.torch_detector import try_channels_last as try_channels_last  # SHIM
