"""Every tensor in a checkpoint, however deep it lies."""

import re
from collections import Counter, deque
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
from torch import Tensor

from yolo_deploy.errors import InputError, listed
from yolo_deploy.networks import pickles

State = dict[str, Tensor]

TOP = "."  # what --weights-key calls the top of the file
MOST_PLACES = 16  # that one dict is read in: objects that refer to each other have countless paths


@dataclass(frozen=True)
class Saved:
    """A checkpoint's tensors, under keys such as `state_dict.model.conv.weight`.

    A prefix of such a key is empty, or ends in a dot.
    """

    path: Path
    tensors: State
    holders: dict[str, str]  # for each key, the prefix of the dict that held it
    chosen: str | None  # the prefix that --weights-key gave

    def under(self, prefix: str) -> State:
        """The tensors whose keys start with `prefix`, by the rest of their keys."""
        return {
            key.removeprefix(prefix): tensor
            for key, tensor in self.tensors.items()
            if key.startswith(prefix)
        }

    def offered(self, prefixes: Collection[str]) -> list[str]:
        """Of these prefixes, the one that --weights-key names, or else all that it allows."""
        if self.chosen is not None and self.chosen in prefixes:
            return [self.chosen]
        return list(filter(self.allows, prefixes))

    def allows(self, key: str) -> bool:
        """Whether a key or a prefix lies within what --weights-key chose."""
        return key.startswith(self.chosen or "")


def read_saved(path: Path, weights_key: str | None = None) -> Saved:
    """Read a PyTorch or safetensors file. Raises `InputError` if it has no tensors to offer."""
    is_safetensors = path.suffix.lower() == ".safetensors"
    with InputError.explaining(f"{path} is truncated or not a checkpoint", Exception):
        loaded = safetensors.torch.load_file(path) if is_safetensors else pickles.load(path)
    tensors, holders = _flatten(loaded, path)
    if not tensors:
        raise InputError(f"{path} holds no weights")
    if weights_key is None:
        return Saved(path, tensors, holders, None)
    for prefix in [""] if weights_key == TOP else [f"{weights_key}.", plain(f"{weights_key}.")]:
        if (prefix or weights_key == TOP) and any(key.startswith(prefix) for key in tensors):
            return Saved(path, tensors, holders, prefix)
    places = listed([name_of(holder) for holder in dict.fromkeys(holders.values())])
    raise InputError(f"{path} has nothing under --weights-key {weights_key}, but under {places}")


def name_of(prefix: str) -> str:
    """A prefix as --weights-key spells it."""
    return prefix.removesuffix(".") or TOP


def plain(key: str) -> str:
    """Without the parts that PyTorch's wrappers, such as DataParallel, add at any depth."""
    return re.sub(r"\b(module|_orig_mod|_(fsdp|checkpoint)_wrapped_module)\.", "", key)


def _flatten(loaded: object, path: Path) -> tuple[State, dict[str, str]]:
    tensors: State = {}
    holders: dict[str, str] = {}
    places: Counter[int] = Counter()
    waiting = deque([("", loaded, {id(loaded)})])
    while waiting:
        prefix, holder, parents = waiting.popleft()
        for name, value in pickles.contents(holder).items():
            if isinstance(value, Tensor):
                key = prefix + plain(str(name))
                if tensors.setdefault(key, value) is not value:
                    raise InputError(f"{path} holds {key} twice, with and without `module.`")
                holders[key] = prefix
            # A config's nodes point back at their parents.
            elif isinstance(value, dict | list | tuple) and id(value) not in parents:
                places[id(value)] += 1
                if places[id(value)] <= MOST_PLACES:
                    waiting.append((f"{prefix}{name}.", value, parents | {id(value)}))
    return tensors, holders
