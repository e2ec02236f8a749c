from yolo_deploy.verify.expected_check import EXACT_ENOUGH as EXACT_ENOUGH  # SHIM
from yolo_deploy.verify.expected_check import check_expected as check_expected  # SHIM
from yolo_deploy.verify.expected_check import describe_values as describe_values  # SHIM
from yolo_deploy.verify.expected_check import describe_lists as describe_lists  # SHIM
