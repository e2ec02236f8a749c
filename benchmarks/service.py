"""`yolo-deploy serve` over loopback, on 500x375 JPEG files.

python -m benchmarks.service rate MODEL.onnx [TUNED.onnx...]   against a plain handler
python -m benchmarks.service soak MODEL.onnx OTHER.onnx [COUNT]  with bad requests and reloads
python -m benchmarks.service overload MODEL.onnx [kept|new]      at ten times its rate
"""

import asyncio
import io
import itertools
import json
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
import uvloop

import yolo_deploy
from benchmarks.common import photos
from benchmarks.http_client import Server, exchange, request, running
from yolo_deploy.intervals import ratio_of
from yolo_deploy.spec.artifacts import sha256

CLIENTS, ROUNDS, TURN_SECONDS, OVERLOAD_SECONDS, RELOADS = 32, 10, 1.0, 10, 20


def jpegs() -> list[bytes]:
    files = [io.BytesIO() for _ in range(24)]
    for photo, file in zip(photos(len(files)), files, strict=True):
        photo.save(file, "JPEG", quality=90)
    return [file.getvalue() for file in files]


def serving(model: object) -> object:
    return running("yolo_deploy", "serve", model, "--port", 0)


def connect(server: Server) -> object:
    return asyncio.open_connection("127.0.0.1", server.port)


def megabytes(server: Server) -> float:
    return psutil.Process(server.process.pid).memory_info().rss / 1e6


async def requests_a_second(server: Server, requests: list[bytes]) -> float:
    async def client() -> int:
        connection, done = await connect(server), 0
        while time.perf_counter() < start + TURN_SECONDS:
            status, _ = await exchange(connection, next(turns))
            assert status == 200
            done += 1
        connection[1].close()
        return done

    start, turns = time.perf_counter(), itertools.cycle(requests)
    counts = await asyncio.gather(*(client() for _ in range(CLIENTS)))
    return sum(counts) / (time.perf_counter() - start)


async def rate(model: str, *others: str) -> None:
    requests = [request("/detect", file) for file in jpegs()]
    with ExitStack() as stack:
        servers = {"plain handler": stack.enter_context(running("benchmarks.plain_service", model))}
        servers |= {path: stack.enter_context(serving(path)) for path in (model, *others)}
        rates = {name: [] for name in servers}
        for _ in range(1 + ROUNDS):
            for name, server in servers.items():
                rates[name].append(await requests_a_second(server, requests))
    for name, own in rates.items():
        ratio = ratio_of(own[1:], rates["plain handler"][1:])
        spread = f"{ratio.value:.2f}x ({ratio.low:.2f} to {ratio.high:.2f})"
        print(f"{name}: {np.median(own[1:]):.0f} requests a second, {spread}")


async def soak(model: str, other: str, count: str = "50000") -> None:
    """The two models take turns, and each answer must be that of the model which it names."""
    files, total, outcomes, memory, right = jpegs(), int(count), Counter(), [], {}
    for path in (model, other):
        with yolo_deploy.load(path) as runner:
            right[sha256(Path(path))] = [runner.predict(file) for file in files]

    async def one(connection: tuple, number: int) -> str:
        file = files[number % len(files)]
        if number % 50 == 7:
            _, writer = await connect(server)
            writer.write(request("/detect", file)[:-1000])
            writer.close()
            return "broken off"
        if number % 50 == 9:
            status, _ = await exchange(connection, request("/detect", file[:5000]))
            return "refused a bad image" if status == 422 else "WRONG"
        status, body = await exchange(connection, request("/detect", file))
        if status != 200:
            return "LOST"
        found = yolo_deploy.Detections.from_dict(answer := json.loads(body))
        wanted = right[answer["sha256"]][number % len(files)]
        same = len(found) == len(wanted) and np.allclose(found.xyxy, wanted.xyxy, atol=0.01)
        return f"right, from {answer['sha256'][:8]}" if same else "WRONG"

    async def client() -> None:
        connection = await connect(server)
        for number in numbers:
            if number % (step := total // RELOADS) == step // 2:
                memory.append(round(megabytes(server)))
                shutil.copy((other, model)[number // step % 2], served)
                server.process.send_signal(signal.SIGHUP)
            outcome = await one(connection, number)
            outcomes[outcome] += 1

    numbers = iter(range(total))
    with tempfile.TemporaryDirectory() as folder:
        served = shutil.copy(model, folder)
        with serving(served) as server:
            await asyncio.gather(*(client() for _ in range(CLIENTS)))
            _, metrics = await exchange(await connect(server), request("/metrics"))
    print(dict(outcomes), f"\nMB before each reload: {memory}")
    print(*(line for line in metrics.decode().splitlines() if "reloads_total{" in line))


async def overload(model: str, connections: str = "kept") -> None:
    """Requests arrive on a schedule, whether or not earlier ones have been answered.

    A request takes an idle connection if there is one and `connections` is "kept". With "new" it
    opens its own, as curl does. So does every health check.
    """
    requests, idle, waits = [request("/detect", file) for file in jpegs()], [], defaultdict(list)

    async def send(sent: bytes, path: str, keeps: bool) -> None:
        start = time.perf_counter()
        connection = idle.pop() if keeps and idle else await connect(server)
        try:
            status, _ = await exchange(connection, sent)
        except ConnectionResetError:
            status, keeps = "reset", False
        waits[f"{path} {status}"].append(1000 * (time.perf_counter() - start))
        if keeps:
            idle.append(connection)
        else:
            connection[1].close()

    with serving(model) as server:
        capacity = max([await requests_a_second(server, requests) for _ in range(3)])
        count, keeps = round(10 * capacity * OVERLOAD_SECONDS), connections == "kept"
        memory, start = [megabytes(server)], time.perf_counter()
        async with asyncio.TaskGroup() as tasks:
            for number in range(count):
                due = start + number / count * OVERLOAD_SECONDS
                if due > time.perf_counter():
                    await asyncio.sleep(due - time.perf_counter())
                tasks.create_task(send(requests[number % len(requests)], "/detect", keeps))
                if number % 100 == 0:
                    tasks.create_task(send(request("/health"), "/health", keeps=False))
                    memory.append(megabytes(server))
        offered = count / (time.perf_counter() - start)
    print(f"It serves {capacity:.0f} a second, and was offered {offered:.0f}.")
    print(f"Memory: {memory[0]:.0f} MB before, and {max(memory):.0f} at most.")
    for name, own in sorted(waits.items()):
        median, p99, most = np.percentile(own, [50, 99, 100])
        print(f"{name}: {len(own)}, p50 {median:.0f} ms, p99 {p99:.0f} ms, at most {most:.0f} ms")


if __name__ == "__main__":
    uvloop.run({"rate": rate, "soak": soak, "overload": overload}[sys.argv[1]](*sys.argv[2:]))
