from yolo_deploy.backends import driver


class Cuda:  # SHIM-BY-HAND: call driver.open_gpu(index), which returns a cuda_api.Cuda
    def __init__(self, index: int) -> None:
        self.current = driver.open_gpu(index).current
