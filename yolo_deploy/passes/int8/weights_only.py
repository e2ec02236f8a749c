from yolo_deploy.passes.int8.quantize import large_layers as large_layers  # SHIM
from yolo_deploy.passes.int8.quantize import with_int8_weights as with_int8_weights  # SHIM
