"""`yolo-deploy doctor`"""

from yolo_deploy.cli import flags
from yolo_deploy.cli.console import show, show_json, show_prose, show_table
from yolo_deploy.extras import versions
from yolo_deploy.measure.machine import cpu_name
from yolo_deploy.runner.doctor import driver_cuda, examine, gpu_names, problems


def command(json: flags.Json = False) -> None:
    """Try every runtime, and print what works and what is wrong."""
    findings, gpus, cuda = examine(), gpu_names(), driver_cuda()
    if json:
        hardware = {"cpu": cpu_name(), "gpus": gpus, "driver_cuda": cuda}
        runtimes = [finding._asdict() for finding in findings]
        show_json(hardware | {"runtimes": runtimes, "problems": problems(), "versions": versions()})
        return
    show(f"CPU: {cpu_name()}")
    show(f"GPU: {', '.join(gpus) or 'none'}")
    show(f"NVIDIA driver: {f'for CUDA up to {cuda}' if cuda else 'none'}\n")
    rows = [(f.runtime, f.device, "yes" if f.works else "no", f.detail) for f in findings]
    show_table(["runtime", "device", "works", ""], rows, text=4)
    for problem in problems():
        show_prose(f"\n{problem}")
