from yolo_deploy.measure.evaluation import STEP as STEP  # SHIM
from yolo_deploy.measure.evaluation import OperatingPoint as OperatingPoint  # SHIM
from yolo_deploy.measure.evaluation import operating_point as operating_point  # SHIM
from yolo_deploy.measure.evaluation import ThresholdSearch as Thresholds  # SHIM
from yolo_deploy.measure.evaluation import whole_run as whole_run  # SHIM
from yolo_deploy.measure.evaluation import best_conf as best_conf  # SHIM
