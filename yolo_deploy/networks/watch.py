"""Watching the user's detect function: finding its network, and planting outputs in its place.

While the function runs, every call of a module on its thread comes here first. The calls are first
recorded, to learn which of them is the network. Later runs follow that record, and can skip the
network's work and give the function an output of our choosing.
"""

import functools
import inspect
import io
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from yolo_deploy.errors import InputError, listed, option
from yolo_deploy.networks.user_module import describe_error
from yolo_deploy.networks.weights import strip_wrappers
from yolo_deploy.networks.wrappers import joined
from yolo_deploy.spec.spec import Size

Floats = NDArray[np.float32]
# Takes a module, its arguments, and a function that makes the call as usual.
Handler = Callable[[nn.Module, tuple[Any, ...], dict[str, Any], Callable[[], Any]], Any]

_patch_lock = threading.RLock()  # all threads share the classes that are patched


class FunctionError(InputError):
    """The user's function raised an exception."""


@dataclass(eq=False)
class _Call:
    """One call of a module, as it was recorded."""

    module: nn.Module
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    image: Tensor | None  # a copy of the first argument, if that is a batch of images
    inner: list["_Call"] = field(default_factory=list)  # all the calls made during this one
    output: Any = None
    gradient: Any = None  # the output's place in autograd's graph, before any change in place

    @property
    def input(self) -> Any:
        return _first(self.arguments, self.keywords)


class WatchedFunction:
    """A function from an image's path to its detections, and the network that it runs."""

    def __init__(self, detect: Callable[[str], Any], name: str, images: Sequence[Path]) -> None:
        """Run it on three images, of which the last two differ in shape. Raises `InputError`."""
        self.detect, self.name = detect, name
        self._direct: set[type] = set()  # classes whose `forward` it calls by name
        with _statistics_restored_on_error() as self._statistics:
            # The first run may load the model, and it shows which classes need watching.
            _, other, calls = (self._record(image) for image in images)
            stages = _stages(calls, self._first_stage(calls, other), name)
            _refuse_training(stages, name)
        self._calls = [call for call in calls if _has_weights(call.module)]
        self._stages = stages
        self.module = _as_one_module(stages)
        assert stages[0].image is not None
        *_, height, width = stages[0].image.shape
        self.size = Size(width, height)

    def grid_layers(self) -> list[tuple[str, ...]]:
        """Where the raw grid may come out, the likeliest first. `()` is the end of `forward`."""
        heads = _heads(self._stages, self.module)
        values = sum(call.output.numel() for call in heads)
        names = self._names()
        places = [[self._stages[-1]], [_block_around(head, self._calls) for head in heads], heads]
        places = [each for each in places if all(isinstance(call.output, Tensor) for call in each)]
        # Decoding as a rule changes the number of values.
        places.sort(key=lambda calls: sum(call.output.numel() for call in calls) != values)
        layers = (
            () if calls == self._stages[-1:] else tuple(names[call.module] for call in calls)
            for calls in places
        )
        return list(dict.fromkeys(layers))

    def input_for(self, image: Path) -> Floats:
        """`[C, H, W]`: what the network is given for this image. The function is stopped there."""
        seen = _Replay(self, [], stop=True)
        with suppress(_Stopped):
            self._run(image, seen)
        return seen.planes(image)

    def call(
        self, layers: Sequence[str], image: Path, planted: Floats | None = None
    ) -> tuple[Floats, Floats, Any]:
        """Run the function, with a flat output `planted` in these layers, or with their own.

        Returns:
            The network's input, the flat output of the layers, and the function's result.
        """
        taps = self._taps(layers)
        seen = _Replay(self, taps, None if planted is None else _split(planted, taps))
        result = self._run(image, seen)
        planes = seen.planes(image)
        if planted is None:
            planted = _array(joined([seen.outputs[tap] for tap in taps])).ravel()
        return planes, planted, result

    def _run(self, image: Path, handler: Handler) -> Any:
        methods = [(nn.Module, "__call__"), *((kind, "forward") for kind in self._direct)]
        with (
            _intercepted(methods, handler),
            torch.compiler.set_stance("force_eager"),
            torch.random.fork_rng(devices=[]),
            torch.set_grad_enabled(torch.is_grad_enabled()),
            redirect_stdout(io.StringIO()),
        ):
            try:
                return self.detect(str(image))
            except (InputError, MemoryError):
                raise
            except (Exception, SystemExit) as error:
                raise FunctionError(
                    f"{self.name} failed on {image.name}: {describe_error(error)}"
                ) from error

    def _record(self, image: Path) -> list[_Call]:
        recorder = _Recorder(self._statistics)
        try:
            self._run(image, recorder)
        except FunctionError:
            # Much code fails on an empty list, which is harmless once the network has run.
            if not recorder.network_has_run:
                raise
        self._direct |= recorder.direct
        return recorder.calls

    def _first_stage(self, calls: list[_Call], other: list[_Call]) -> _Call:
        """The first module with weights that is given each image at one size."""
        pairs = zip(_given_images(calls), _given_images(other), strict=False)
        sizes = []
        for (call, image), (_, other_image) in pairs:
            if image.shape != other_image.shape:
                sizes = [str(Size(*each.shape[:1:-1])) for each in (image, other_image)]
            elif len(image) > 1:
                raise InputError(
                    f"{self.name} gives its network {len(image)} images for one photo, as flips or "
                    "tiles do. An export runs the network once, on the whole photo."
                )
            elif not torch.equal(image, other_image):
                return call
        if sizes:
            raise InputError(
                f"{self.name} gives its network {listed(sizes)} for photos of two shapes. An "
                "export has one input size, so resize or pad every photo to the same size."
            )
        raise InputError(
            f"{self.name} does not give the image at its path to a torch.nn.Module as floats "
            "`[1, 3, H, W]`. It must run the PyTorch network itself, on the calling thread."
        )

    def _names(self) -> dict[nn.Module, str]:
        return {each: strip_wrappers(f"{name}.")[:-1] for name, each in self.module.named_modules()}

    def _taps(self, layers: Sequence[str]) -> list[_Call]:
        """The recorded calls of these layers, or else the last stage's."""
        names = self._names()
        calls = {names.get(call.module): call for call in reversed(self._calls)}
        wanted = [strip_wrappers(f"{layer}.")[:-1] for layer in layers]
        if missing := [layer for layer in wanted if layer not in calls]:
            raise InputError(
                f"{option('output_layer')}: {self.name} runs no layer {listed(missing)} that has "
                "weights"
            )
        taps = [calls[layer] for layer in wanted] or self._stages[-1:]
        for tap in taps:
            if tap.output.dtype not in (torch.float32, torch.float64):
                raise InputError(
                    f"{self.name} runs its network in {tap.output.dtype}, whose rounding hides the "
                    f"dialect. Run it in float32, and lower the export with {option('precision')}."
                )
        return taps


# Following the record


class _Stopped(BaseException):
    """Ends the function early, even if it catches `Exception`."""


def _split(output: Floats, taps: Sequence[_Call]) -> dict[_Call, Tensor]:
    """Each tap's part of a flat output, which undoes their joining."""
    counts = [tap.output.numel() for tap in taps]
    places = zip(torch.arange(sum(counts)).split(counts), taps, strict=True)
    order = joined([part.view(tap.output.shape) for part, tap in places]).flatten().argsort()
    parts = zip(torch.tensor(output)[order].split(counts), taps, strict=True)
    return {tap: part.view(tap.output.shape).to(tap.output).clone() for part, tap in parts}


class _Replay:
    """Handles one run of the function, whose network may be a new copy of the recorded one."""

    def __init__(
        self,
        function: WatchedFunction,
        taps: Sequence[_Call],
        planted: dict[_Call, Tensor] | None = None,
        *,
        stop: bool = False,
    ) -> None:
        self.function, self.taps, self.planted, self.stop = function, taps, planted, stop
        self.outputs: dict[_Call, Tensor] = {}  # of the taps
        self._image: Tensor | None = None
        self._expected = iter(function._calls)

    def __call__(
        self,
        module: nn.Module,
        arguments: tuple[Any, ...],
        keywords: dict[str, Any],
        run: Callable[[], Any],
    ) -> Any:
        call = next(self._expected, None) if _has_weights(module) else None
        if call is self.function._stages[0]:
            self._image = _copy_if_image(_first(arguments, keywords))
            if self.stop:
                raise _Stopped
        if not call or self._image is None:
            return run()

        holds_tap = any(tap in call.inner for tap in self.taps)
        if self.planted and isinstance(call.output, Tensor) and not holds_tap:
            for inner in call.inner:
                if _has_weights(inner.module):
                    next(self._expected)
            # Nothing but the planted layers reads the other layers' outputs.
            return self.planted.get(call, torch.zeros_like(call.output))
        output = run()
        if call in self.taps:
            self.outputs[call] = output.detach().clone()
        return output

    def planes(self, image: Path) -> Floats:
        """What the network was given. Raises `InputError` if it did not run as it was recorded."""
        recorded = self.function._stages[0].image
        assert recorded is not None
        if self._image is None:
            raise InputError(
                f"for {image.name}, {self.function.name} did not run its network. It must do so "
                "in every call, so it cannot cache its results."
            )
        if self._image.shape != recorded.shape:
            raise InputError(
                f"for {image.name}, {self.function.name} did not give its network one image of "
                f"{self.function.size}, as it did for other images. It must do so in every call."
            )
        return _array(self._image[0])


# Making the record


class _Recorder:
    """Handles one run of the function, and lists its calls of modules in the order they begin."""

    def __init__(self, statistics: list[tuple[Tensor, Tensor]]) -> None:
        self.calls: list[_Call] = []
        self.direct: set[type] = set()
        self.network_has_run = False
        self._statistics = statistics
        self._depth = 0

    def __call__(
        self,
        module: nn.Module,
        arguments: tuple[Any, ...],
        keywords: dict[str, Any],
        run: Callable[[], Any],
    ) -> Any:
        if not self._depth:
            self.direct |= _classes_in_forward()
        if _needs_eval(module):
            self._statistics += [(buffer, buffer.clone()) for buffer in module.buffers()]
        call = _Call(module, arguments, keywords, _copy_if_image(_first(arguments, keywords)))
        self.calls.append(call)
        start = len(self.calls)
        self._depth += 1
        try:
            call.output = run()
        finally:
            self._depth -= 1
            call.inner = self.calls[start:]
        call.gradient = getattr(call.output, "grad_fn", None)
        self.network_has_run |= not self._depth and _has_weights(module)
        return call.output


def _classes_in_forward() -> set[type]:
    """The classes whose `forward` is running now. Called by name, it bypasses `__call__`."""
    frames = (each.frame for each in inspect.stack(context=0) if each.function == "forward")
    owners = (frame.f_locals.get("self") for frame in frames)
    return {
        next(kind for kind in type(owner).__mro__ if "forward" in vars(kind))
        for owner in owners
        if isinstance(owner, nn.Module)
    }


@contextmanager
def _intercepted(methods: Iterable[tuple[type, str]], handler: Handler) -> Iterator[None]:
    """For the block, send this thread's calls of these methods to the handler."""
    thread = threading.get_ident()

    def replacement(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def intercept(module: nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
            run = functools.partial(method, module, *arguments, **keywords)
            ours = threading.get_ident() == thread
            return handler(module, arguments, keywords, run) if ours else run()

        return intercept

    with _patch_lock, ExitStack() as undo:
        for kind, name in methods:
            undo.callback(setattr, kind, name, vars(kind)[name])
            setattr(kind, name, replacement(vars(kind)[name]))
        yield


@contextmanager
def _statistics_restored_on_error() -> Iterator[list[tuple[Tensor, Tensor]]]:
    """Yield a list for buffers and their copies. Our images must not train a batch norm."""
    saved: list[tuple[Tensor, Tensor]] = []
    try:
        yield saved
    except BaseException:
        with torch.inference_mode():
            for buffer, before in reversed(saved):
                buffer.copy_(before)
        raise


# Reading the record


def _given_images(calls: Sequence[_Call]) -> list[tuple[_Call, Tensor]]:
    return [(x, x.image) for x in calls if x.image is not None and _has_weights(x.module)]


def _stages(calls: list[_Call], first: _Call, name: str) -> list[_Call]:
    """The calls from the first to the last one with weights, each fed by the one before."""
    stages: list[_Call] = []
    position = calls.index(first)
    while any(_has_weights(call.module) for call in calls[position:]):
        call = calls[position]
        if stages and call.module is first.module:
            raise InputError(
                f"{name} runs its network several times for one photo, as flips or tiles do. "
                "An export runs it once, on the whole photo."
            )
        if stages and (call.input is not stages[-1].output or len(call.arguments) > 1):
            kinds = [type(each.module).__name__ for each in (stages[-1], call)]
            raise InputError(
                f"{name} runs the modules {' and '.join(kinds)} with code of its own between "
                "them. Put them and that code into the `forward` of one torch.nn.Module."
            )
        stages.append(call)
        position += 1 + len(call.inner)
    return stages


def _refuse_training(stages: Sequence[_Call], name: str) -> None:
    for call in (each for stage in stages for each in (stage, *stage.inner)):
        if _needs_eval(call.module):
            raise InputError(
                f"{name} runs its network in training mode, where its "
                f"{type(call.module).__name__} layers give other results. Call `.eval()` on it."
            )


def _needs_eval(module: nn.Module) -> bool:
    drops = isinstance(module, nn.modules.dropout._DropoutNd) and module.p > 0
    return module.training and (drops or getattr(module, "track_running_stats", False))


def _as_one_module(stages: Sequence[_Call]) -> nn.Module:
    first, *rest = stages
    module = first.module
    if len(first.arguments) + len(first.keywords) > 1:
        keywords = dict(list(first.keywords.items())[not first.arguments :])
        module = _WithArguments(module, first.arguments[1:], keywords)
    return nn.Sequential(module, *(call.module for call in rest)) if rest else module


class _WithArguments(nn.Module):
    """Passes the further arguments that the function gives to `forward`."""

    def __init__(self, module: nn.Module, arguments: Sequence[Any], keywords: Any) -> None:
        super().__init__()
        self.module, self.arguments, self.keywords = module, arguments, keywords

    def forward(self, planes: Tensor) -> Any:
        return self.module(planes, *self.arguments, **self.keywords)


def _heads(stages: Sequence[_Call], module: nn.Module) -> list[_Call]:
    """The layers with weights whose outputs no other such layer reads, as autograd shows."""
    recorder = _Recorder([])
    with (
        _intercepted([(nn.Module, "__call__")], recorder),
        torch.compiler.set_stance("force_eager"),
        torch.enable_grad(),
        redirect_stdout(io.StringIO()),
        suppress(Exception),  # decoding may refuse a tensor that has a gradient
    ):
        assert stages[0].image is not None
        module(stages[0].image.clone().requires_grad_().clone())

    traced = _layers(recorder.calls)
    read, waiting = set(), [getattr(call.input, "grad_fn", None) for call in traced]
    while waiting:
        if (node := waiting.pop()) and node not in read:
            read.add(node)
            waiting += [source for source, _ in node.next_functions]
    unread = {call.module for call in traced if call.gradient and call.gradient not in read}
    layers = _layers([each for stage in stages for each in (stage, *stage.inner)])
    return [call for call in layers if call.module in unread] or layers[-1:]


def _layers(calls: Sequence[_Call]) -> list[_Call]:
    """The calls of modules with weights that give a tensor, and hold no other such call."""
    return [
        call
        for call in calls
        if _has_weights(call.module)
        and isinstance(call.output, Tensor)
        and not any(_has_weights(each.module) for each in call.inner)
    ]


def _block_around(layer: _Call, calls: Sequence[_Call]) -> _Call:
    """The outermost `Sequential` that ends with this layer and its activation, or the layer."""
    blocks = (call for call in calls if isinstance(call.module, nn.Sequential))
    return next((call for call in blocks if _layers(call.inner)[-1:] == [layer]), layer)


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _first(arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    return next(iter((*arguments, *keywords.values())), None)


def _copy_if_image(value: object) -> Tensor | None:
    """A copy of floats `[N, 1 or 3, H, W]`, since a module may change them in place."""
    if isinstance(value, Tensor) and value.is_floating_point() and value.ndim == 4:
        return value.detach().clone() if value.shape[1] in (1, 3) else None
    return None


def _array(tensor: Tensor) -> Floats:
    values: Floats = tensor.float().numpy(force=True)
    return values
