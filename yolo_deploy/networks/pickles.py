"""Reading PyTorch's pickled files without running anything that they name."""

import pickle
import types
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from yolo_deploy.errors import InputError


def load(path: Path) -> object:
    """What `torch.save` wrote, on the CPU. An object of a foreign class comes back as a `Stub`."""
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except RuntimeError as error:
            if "TorchScript" in str(error):  # PyTorch's own message advises the unsafe way
                raise InputError(
                    f"{path} is TorchScript, which is code and is not run. Where it was made, save "
                    "the weights alone: torch.save(model.state_dict(), path)"
                ) from error
            raise
        except pickle.UnpicklingError:
            file.seek(0)
            return torch.load(file, "cpu", _STUBBING_PICKLE, weights_only=False)


def contents(value: object) -> Mapping[Any, object]:
    """What a loaded value holds, by key, index or attribute. For a module, its state dict."""
    if isinstance(value, Stub):
        if value.attributes.keys() >= {"_parameters", "_buffers", "_modules"}:
            return _state_dict(value)
        return {**value, **value.attributes}
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return value if isinstance(value, Mapping) else {}


def _state_dict(module: "Stub") -> dict[str, object]:
    own = module.attributes
    unsaved = own.get("_non_persistent_buffers_set", ())
    state = dict(own["_parameters"])
    state |= {key: buffer for key, buffer in own["_buffers"].items() if key not in unsaved}
    for name, child in own["_modules"].items():
        state |= {f"{name}.{key}": value for key, value in contents(child).items()}
    return state


class Stub(dict[Any, object]):
    """Stands for any class or function. It keeps items and attributes, and does nothing else."""

    attributes: Mapping[str, Any] = types.MappingProxyType({})
    __hash__ = object.__hash__  # type: ignore[assignment]  # an enum may be a key

    def __init__(self, *arguments: object, **keywords: object) -> None:
        # Some kinds of dict are pickled as a call with their items.
        for argument in arguments:
            if isinstance(argument, Mapping):
                self.update(argument)

    def __call__(self, *arguments: object) -> "Stub":
        return Stub(*arguments)

    def __setstate__(self, state: object) -> None:
        if isinstance(state, Mapping):
            self.attributes = state

    def extend(self, items: Iterable[object]) -> None:
        """Take the items of a kind of list."""
        self.update(list(enumerate(items, len(self))))

    def append(self, item: object) -> None:
        """Take one item of a kind of list."""
        self.extend([item])


# Stubs as well, since a pickle can set the attributes of a function but not of these.
class _Tensor(Stub):
    def __new__(cls, storage: Any, offset: Any, size: Any, stride: Any, *rest: object) -> Any:
        return torch._utils._rebuild_tensor(storage, offset, size, stride)


class _Parameter(Stub):
    def __new__(cls, tensor: object, *rest: object) -> Any:
        return tensor


class _TensorSubclass(Stub):
    def __new__(cls, rebuild: Any, subclass: object, arguments: Any, state: object) -> Any:
        return rebuild(*arguments)


class _NestedClass(Stub):
    def __new__(cls, owner: object, name: object) -> Any:
        return Stub


_KNOWN_NAMES: dict[str, type] = {
    "OrderedDict": OrderedDict,
    "set": set,
    "getattr": _NestedClass,
    "_rebuild_tensor": _Tensor,
    "_rebuild_tensor_v2": _Tensor,
    "_rebuild_parameter": _Parameter,
    "_rebuild_parameter_with_state": _Parameter,
    "_rebuild_from_type_v2": _TensorSubclass,
}


class _Unpickler(pickle.Unpickler):
    """Imports nothing: every name in the file is one of the classes above."""

    def find_class(self, module: str, name: str) -> type:
        return _KNOWN_NAMES.get(name, Stub)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, _storages_only(value) if name == "persistent_load" else value)


def _storages_only(persistent_load: Callable[[Any], object]) -> Callable[[Any], object]:
    """The legacy format also keeps modules' source by persistent id, which PyTorch acts on."""
    return lambda saved_id: persistent_load(saved_id) if saved_id[0] == "storage" else Stub


_STUBBING_PICKLE = types.SimpleNamespace(
    __name__=__name__,
    Unpickler=_Unpickler,
    load=lambda file, **options: _Unpickler(file, **options).load(),
)
