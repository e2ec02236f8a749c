from yolo_deploy.verify.comparison import differences as differences  # SHIM
from yolo_deploy.verify.comparison import Comparison as Comparison  # SHIM
