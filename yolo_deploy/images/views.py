from yolo_deploy.images.read import HostImage as HostImage  # SHIM
from yolo_deploy.images.read import Pixels as Pixels  # SHIM
from yolo_deploy.images.read import extent as extent  # SHIM
from yolo_deploy.images.read import is_dense as is_dense  # SHIM
from yolo_deploy.images.read import memory_of as memory_of  # SHIM
from yolo_deploy.images.read import pixels_of as pixels_of  # SHIM
from yolo_deploy.images.read import size_of as size_of  # SHIM
