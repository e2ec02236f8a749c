from yolo_deploy.images.preprocess import DARKNET_BITS as DARKNET_BITS  # SHIM
from yolo_deploy.images.preprocess import PILLOW_BITS as PILLOW_BITS  # SHIM
from yolo_deploy.images.preprocess import Taps as Taps  # SHIM
from yolo_deploy.images.preprocess import float_taps as float_taps  # SHIM
from yolo_deploy.images.preprocess import goes_down_first as goes_down_first  # SHIM
from yolo_deploy.images.preprocess import integer_taps as integer_taps  # SHIM
