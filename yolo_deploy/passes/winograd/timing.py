from yolo_deploy.passes.winograd_tuning import fastest_tilings as fastest_tilings  # SHIM
from yolo_deploy.passes.winograd_tuning import suitable_layers as suitable_layers  # SHIM
