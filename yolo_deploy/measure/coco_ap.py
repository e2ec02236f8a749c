from yolo_deploy.measure.accuracy import COCO_IOUS as COCO_IOUS  # SHIM
from yolo_deploy.measure.accuracy import COCO_RECALLS as COCO_RECALLS  # SHIM
from yolo_deploy.measure.accuracy import COCO_MOST_DETECTIONS as COCO_MOST_DETECTIONS  # SHIM
from yolo_deploy.measure.accuracy import coco_ap as coco_ap  # SHIM
