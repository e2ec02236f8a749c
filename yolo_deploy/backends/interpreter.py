from yolo_deploy.backends.torch_detector import Interpreter as Interpreter  # SHIM
