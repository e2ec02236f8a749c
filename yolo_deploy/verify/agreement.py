from yolo_deploy.verify.matching import Agreement as Agreement  # SHIM
from yolo_deploy.verify.matching import judging_threshold as judging_threshold  # SHIM
from yolo_deploy.verify.matching import agreement as agreement  # SHIM
