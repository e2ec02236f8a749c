"""`yolo-deploy doctor`"""

from yolo_deploy.cli import flags
from yolo_deploy.cli.console import show, show_json, show_table
from yolo_deploy.extras import versions
from yolo_deploy.measure.footprint import cpu_name
from yolo_deploy.runtimes.health import examine, gpu_names


def command(json: flags.Json = False) -> None:
    findings, gpus = examine(), gpu_names()
    if json:
        runtimes = [finding._asdict() for finding in findings]
        show_json({"cpu": cpu_name(), "gpus": gpus, "runtimes": runtimes, "versions": versions()})
        return
    show(f"CPU: {cpu_name()}\nGPU: {', '.join(gpus) or 'none'}\n")
    rows = [(f.runtime, f.device, "yes" if f.works else "no", f.detail) for f in findings]
    show_table(["runtime", "device", "works", ""], rows, text=4)
