from yolo_deploy.cli.predict import Predictor as Prediction  # SHIM
