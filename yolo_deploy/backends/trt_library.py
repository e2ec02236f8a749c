from yolo_deploy.backends.tensor_rt import Library as Library  # SHIM
from yolo_deploy.backends.tensor_rt import defer_signals as signals_put_off  # SHIM
from yolo_deploy.backends.tensor_rt import library as library  # SHIM
