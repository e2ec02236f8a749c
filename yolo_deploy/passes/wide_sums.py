from yolo_deploy.passes.fp16 import sum_in_fp32 as sum_in_fp32  # SHIM
