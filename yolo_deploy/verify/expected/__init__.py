from yolo_deploy.verify.expected_check import check_expected as check_expected  # SHIM
from yolo_deploy.verify.comparison import read_expected as read_expected  # SHIM
