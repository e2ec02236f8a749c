"""Sharing one backend between threads.

A backend has `concurrency` slots, and each runs one batch at a time. `predict` takes a slot on the
calling thread. `submit`, `predict_async` and `stream` queue their calls for one pool of workers,
which prepare the images and run those that are ready as one batch.

Ctrl-C and signal handlers can interrupt the calling thread almost anywhere. So that thread waits
only on a `SimpleQueue`, which is written in C and cannot be left half changed.
"""

import functools
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np

from yolo_deploy import fork
from yolo_deploy.backends.base import Backend, InputImage, Thresholds
from yolo_deploy.cores import usable_cores
from yolo_deploy.errors import InputError, RuntimeFailure
from yolo_deploy.images.detections import Detections
from yolo_deploy.runner.stats import Recorder
from yolo_deploy.spec.tensors import Outputs

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")

MAX_READERS = 8  # the most threads that decode and resize at once
CLOSE_POLL_SECONDS = 0.001
CLOSED = "this Runner is closed"
FORKED = "a Runner cannot be used across a fork; call load() in the child"


class Job(NamedTuple):
    """One image that is ready for the graph."""

    pixels: InputImage
    thresholds: tuple[float, float]
    finish: Callable[[Outputs, int], Detections | InputError]  # takes the index in the batch


MakeJob = Callable[[], Job]  # reads and resizes one image, on any thread


class _ThisThread(threading.local):
    in_call = False
    is_worker = False


_this_thread = _ThisThread()


def marks_call(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """Flag the thread while the function runs, since it may then hold a slot or a lock.

    A `close` that interrupts the function sees the flag, and does not wait on this thread.
    """

    @functools.wraps(function)
    def marked(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Returned:
        before = _this_thread.in_call
        try:  # Ctrl-C could skip the exit of a context manager, and leave the flag set
            _this_thread.in_call = True
            return function(*arguments, **keywords)
        finally:
            _this_thread.in_call = before

    return marked


class Scheduler:
    """Gives each batch a slot of the backend, and forms batches from the calls that are queued.

    A lone call runs at once, so batches form only while every slot is busy. The workers start when
    they are first needed.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend: Backend | None = backend
        self._close_backend = weakref.finalize(self, backend.close)
        self._close_backend.atexit = False
        self._closed = False
        self._owner = fork.Owner(FORKED)
        self._begun: dict[object, None] = {}  # a token for each call that `close` must wait for
        self.recorder = Recorder()

        self._slot_count, self._max_batch = backend.settings.concurrency, backend.metadata.max_batch
        self._free_slots = _queue_of(self._slot_count)
        self._pausing = threading.Lock()

        # `submit_when_room` admits a batch for each slot, and the next batch.
        self._room = _queue_of((self._slot_count + 1) * self._max_batch)
        self._calls: set[_Call] = set()  # those that a worker has yet to finish with
        self._ready: queue.Queue[tuple[_Call, Job]] = queue.Queue(self._max_batch)
        self._waiting_for_slot = threading.Lock()
        # Beside the readers, one worker runs in each slot and one waits for the next free slot.
        self._workers = ThreadPoolExecutor(
            min(MAX_READERS, usable_cores()) + self._slot_count + 1,
            thread_name_prefix="yolo-deploy",
            initializer=_mark_worker,
        )
        fork.protect(self)

    def check_open(self) -> None:
        """Raise `RuntimeFailure` once `close` has been called, and in a forked child."""
        self._owner.check()
        if self._closed:
            raise RuntimeFailure(CLOSED)

    @property
    def queue_depth(self) -> int:
        """The queued calls that are neither finished nor cancelled."""
        return sum(call.make_job is not _cancelled for call in self._calls.copy())

    @marks_call
    def before_close(self, work: Callable[[], Returned]) -> Returned:
        """Call `work` on this thread. If it starts, a `close` waits for it to end."""
        token = object()
        try:
            self._begun[token] = None  # first, so that either `close` sees it or it sees `close`
            self.check_open()
            return work()
        finally:
            self._begun.pop(token, None)

    def run_batch(
        self, backend: Backend, images: Sequence[InputImage], thresholds: Thresholds, slot: int
    ) -> Outputs:
        """Run a batch in a slot that this thread holds, and record it."""
        start = time.perf_counter()
        try:
            outputs = backend.run(images, thresholds, slot)
        except Exception:
            self.recorder.failed(len(images))
            raise
        self.recorder.stage("infer", start, batch=len(images))
        return outputs

    @marks_call
    def in_slot(self, work: Callable[[Backend, int], Returned]) -> Returned:
        """Wait for a free slot, and call `work(backend, slot)` on this thread."""
        self._owner.check()
        # Ctrl-C can strike between a call and the `try` after it, and the slot would be lost for
        # good. It cannot strike between a `for` and its body.
        for slot in iter(self._free_slots.get, None):
            try:
                return work(self._open_backend(), slot)
            finally:
                self._free_slots.put(slot)
        raise AssertionError("the queue holds no None")

    @marks_call
    def submit(
        self, make_job: MakeJob, when_done: Callable[[], None] = lambda: None
    ) -> Future[Detections]:
        """Queue a call, without waiting. Its image is read when a worker comes to it."""
        call = _Call(make_job, when_done)
        self._calls.add(call)
        try:
            self._workers.submit(self._work, call)
        except RuntimeError as error:
            call.cancel()
            self._calls.discard(call)
            reason = CLOSED if self._closed else f"cannot start the call: {error}"
            raise RuntimeFailure(reason) from error
        return call

    def submit_when_room(self, make_job: MakeJob) -> Future[Detections]:
        """Queue a call, but first wait while too many that came this way are unfinished."""
        if _this_thread.is_worker:  # a callback would wait for room that only its worker can make
            return self.submit(make_job)
        make_room_once = functools.cache(functools.partial(self._room.put, 0))
        for _ in iter(self._room.get, None):  # as in `in_slot`, so that Ctrl-C loses no place
            try:
                return self.submit(make_job, when_done=make_room_once)
            except BaseException:
                make_room_once()
                raise
        raise AssertionError("the queue holds no None")

    def close(self, then: Callable[[], None]) -> None:
        """Refuse new calls, finish those that have begun, free the backend, and call `then`.

        If the calls could be waiting for this very thread, another thread does all the waiting.
        """
        if not self._owner.is_this_process:
            return  # the threads and the GPU belong to the parent
        self._closed = True
        if _this_thread.in_call or _this_thread.is_worker or self._holds_up_a_future():
            name = "yolo-deploy-close"
            threading.Thread(target=self._shut_down, args=[then], name=name, daemon=False).start()
        else:
            self._shut_down(then)

    @contextmanager
    def paused(self, timeout: float | None = None) -> Iterator[None]:
        """Wait for the batches that are running, and start none. Raises `queue.Empty` if late."""
        held = []
        with self._pausing:  # two threads that each held some slots would wait for each other
            try:
                for _ in range(self._slot_count):
                    held.append(self._free_slots.get(timeout=timeout))
                yield
            finally:
                for slot in held:
                    self._free_slots.put(slot)

    def _work(self, call: "_Call") -> None:
        """Prepare one image on a worker, and see that a batch will take it."""
        try:
            start = time.perf_counter()
            job = call.make_job()
            call.waits_since += time.perf_counter() - start
            self._ready.put((call, job))
        except BaseException as error:
            if call.set_running_or_notify_cancel():
                call.set_exception(error)
            self._calls.discard(call)
            return
        # If another worker is waiting for a slot already, its batch will include this image.
        if self._waiting_for_slot.acquire(blocking=False):
            slot = self._free_slots.get()
            self._waiting_for_slot.release()
            self._run_ready(slot)

    def _run_ready(self, slot: int) -> None:
        """Run the images that are ready as one batch, free the slot, and complete their calls."""
        batch = self._take_ready()
        results: Sequence[Detections | BaseException]
        try:
            results = self._run_batch(list(batch.values()), slot)
        except BaseException as error:
            results = [error] * len(batch)
        for call, result in zip(batch, results, strict=True):
            if isinstance(result, BaseException):
                call.set_exception(result)
            else:
                call.set_result(result)
            self._calls.discard(call)

    def _take_ready(self) -> dict["_Call", Job]:
        batch: dict[_Call, Job] = {}
        with suppress(queue.Empty):
            while len(batch) < self._max_batch:
                call, job = self._ready.get_nowait()
                if call.set_running_or_notify_cancel():
                    batch[call] = job
                    self.recorder.stage("wait", call.waits_since)
                else:
                    self._calls.discard(call)
        return batch

    def _run_batch(self, jobs: Sequence[Job], slot: int) -> list[Detections | InputError]:
        try:
            if not jobs:  # they were cancelled, or an earlier batch took them
                return []
            thresholds = np.array([job.thresholds for job in jobs], np.float32)
            images = [job.pixels for job in jobs]
            outputs = self.run_batch(self._open_backend(), images, thresholds, slot)
        finally:
            self._free_slots.put(slot)
        return [job.finish(outputs, index) for index, job in enumerate(jobs)]

    def _open_backend(self) -> Backend:
        if (backend := self._backend) is None:
            raise RuntimeFailure(CLOSED)
        return backend

    def _holds_up_a_future(self) -> bool:
        return any(call.is_held_by_this_thread() for call in self._calls.copy())

    @marks_call
    def _shut_down(self, then: Callable[[], None]) -> None:
        while self._begun:  # the callers take no lock for this, which Ctrl-C could leave held
            time.sleep(CLOSE_POLL_SECONDS)
        self._workers.shutdown()
        self._backend = None
        with self.paused():
            self._close_backend()
        then()


class _Call(Future[Detections]):
    """The future of a queued call. It holds the call's image until it is done or cancelled."""

    result = marks_call(Future.result)
    exception = marks_call(Future.exception)

    def __init__(self, make_job: MakeJob, when_done: Callable[[], None]) -> None:
        super().__init__()
        self.make_job, self._when_done = make_job, when_done
        self.waits_since = time.perf_counter()  # moved on by the time that preparing it takes
        self._waiters: _Waiters = _Waiters()
        super().add_done_callback(_Call._let_go)  # type: ignore[arg-type]

    def add_done_callback(self, fn: Callable[[Future[Detections]], object]) -> None:
        """As in any `Future`, but the callback cannot end a worker, which has other calls to do."""

        @marks_call
        def contained(future: Future[Detections]) -> None:
            try:
                fn(future)
            except BaseException as error:
                if isinstance(error, Exception) or not _this_thread.is_worker:
                    raise
                # A `Future` logs an `Exception` and goes on, but lets SystemExit through.
                raise RuntimeError(f"the callback raised {error!r}, which is ignored") from error

        super().add_done_callback(contained)

    def is_held_by_this_thread(self) -> bool:
        """Whether this thread may hold a lock that a worker needs to complete the future.

        `concurrent.futures.wait` and `as_completed` take such locks without calling any method of
        the future, so `marks_call` cannot flag them.
        """
        owns_lock: bool = self._condition._is_owned()  # type: ignore[attr-defined]
        return owns_lock or any(each.thread == threading.get_ident() for each in self._waiters[:])

    def _let_go(self) -> None:
        self.make_job = _cancelled
        self._when_done()


class _Waiters(list[Any]):
    """A future's list of the `wait` and `as_completed` calls on it, with the thread of each."""

    def append(self, waiter: Any) -> None:
        waiter.thread = threading.get_ident()
        super().append(waiter)


def _cancelled() -> Job:
    raise CancelledError


def _mark_worker() -> None:
    _this_thread.is_worker = True


def _queue_of(count: int) -> queue.SimpleQueue[int]:
    """A queue that holds the numbers below `count`."""
    numbers: queue.SimpleQueue[int] = queue.SimpleQueue()
    for number in range(count):
        numbers.put(number)
    return numbers
