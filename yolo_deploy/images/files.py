from yolo_deploy.images.file_formats import is_animated as is_animated  # SHIM
from yolo_deploy.images.file_formats import open_image as open_image  # SHIM
from yolo_deploy.images.file_formats import pillow_errors as pillow_errors  # SHIM
from yolo_deploy.images.read import check_max_pixels as check_max_pixels  # SHIM
from yolo_deploy.images.read import check_size as check_size  # SHIM
