from yolo_deploy.images.preprocess import resample as resample  # SHIM
from yolo_deploy.images.preprocess import resize as resize  # SHIM
