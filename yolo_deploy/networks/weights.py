"""Reading a checkpoint's tensors, and loading the one set of them that fits a network.

Every tensor gets a dotted key, such as `state_dict.model.conv.weight`, however deep it lies. A set
of weights is then known by its prefix, such as `state_dict.model.`, which is empty for the top of
the file and otherwise ends in a dot.
"""

import logging
import pickle
import re
import threading
import warnings
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import safetensors.torch
import torch
from torch import Tensor, nn

from yolo_deploy.errors import InputError, listed, option

log = logging.getLogger(__name__)

StateDict = dict[str, Tensor]

TOP = "."  # what `weights_key` calls the top of the file
MAX_VISITS = 16  # to one dict, since objects that refer to each other have countless paths
SAVE_AGAIN = "Where it was made, save the weights alone: torch.save(model.state_dict(), path)"
PARAMETRIZED = (
    "The file has the inputs of a parametrization, but not its code. Register it in the code that "
    "builds the network, or call `parametrize.remove_parametrizations` before saving."
)

# What batch norm, thop and torchstat keep inside layers. A network runs the same without them.
LAYER_COUNTERS = {
    "num_batches_tracked", "total_ops", "total_params", "input_shape", "output_shape",
    "parameter_quantity", "inference_memory", "MAdd", "duration", "Flops", "Memory",
}  # fmt: skip
# What training loops and weight averaging keep beside layers.
BOOKKEEPING = LAYER_COUNTERS | {
    "n_averaged", "initted", "decay", "updates", "num_updates", "step", "steps", "global_step",
    "epoch",
}  # fmt: skip
# Words that mark a single number, such as `best_map`, as a metric of the training run.
METRIC_WORDS = {"best", "loss", "acc", "accuracy", "map", "ap", "lr", "epoch", "iter", "iteration"}

_safe_globals_lock = threading.Lock()  # PyTorch keeps one list of safe globals for all threads


@dataclass(frozen=True)
class CheckpointTensors:
    """All the tensors in a checkpoint file, by their dotted keys."""

    path: Path
    tensors: StateDict
    holders: dict[str, str]  # for each key, the prefix of the dict that held the tensor
    chosen: str | None  # the prefix that `weights_key` names

    def under(self, prefix: str) -> StateDict:
        """The tensors whose keys start with `prefix`, by the rest of their keys."""
        return {
            key.removeprefix(prefix): tensor
            for key, tensor in self.tensors.items()
            if key.startswith(prefix)
        }

    def allows(self, key: str) -> bool:
        """Whether a key or a prefix lies within the part of the file that the user chose."""
        return key.startswith(self.chosen or "")

    def candidates(self, prefixes: Collection[str]) -> list[str]:
        """The prefix that the user chose if it is among these, or else all that lie within it."""
        if self.chosen is not None and self.chosen in prefixes:
            return [self.chosen]
        return list(filter(self.allows, prefixes))

    def several_sets_error(self, prefixes: Sequence[str]) -> InputError:
        """The error that asks the user to choose among the weights under these prefixes."""
        return InputError(
            f"{self.path} holds {len(prefixes)} sets of weights: "
            f"{', '.join(map(_as_key, prefixes))}. Choose one with {option('weights_key')}."
        )


def read_tensors(path: Path, weights_key: str | None = None) -> CheckpointTensors:
    """Read a PyTorch or safetensors file, without running any code that it names.

    Raises `InputError` if the file has no tensors, or none under `weights_key`.
    """
    is_safetensors = path.suffix.lower() == ".safetensors"
    with InputError.explaining(f"{path} is truncated or not a checkpoint", Exception):
        loaded = safetensors.torch.load_file(path) if is_safetensors else _unpickle(path)
    tensors, holders = _flatten(loaded, path)
    if not tensors:
        raise InputError(f"{path} holds no weights")
    if weights_key is None:
        return CheckpointTensors(path, tensors, holders, None)
    if weights_key == TOP:
        return CheckpointTensors(path, tensors, holders, "")
    for prefix in (f"{weights_key}.", strip_wrappers(f"{weights_key}.")):
        if prefix and any(key.startswith(prefix) for key in tensors):
            return CheckpointTensors(path, tensors, holders, prefix)
    places = listed([_as_key(holder) for holder in dict.fromkeys(holders.values())])
    raise InputError(
        f"{path} has nothing under {option('weights_key', weights_key)}, but under {places}"
    )


def load_weights(
    module: nn.Module,
    saved: CheckpointTensors,
    advice: str,
    saved_as: Mapping[str, str] | None = None,
) -> None:
    """Give the module every weight, from the only set in the checkpoint that fits it.

    `saved_as` maps the module's layers to the checkpoint's, where their names differ. Raises
    `InputError` if several sets fit, or if none does; then the message ends with `advice`.
    """

    def saved_key(key: str) -> str:
        layer, _, field = key.rpartition(".")
        return f"{saved_as[layer]}.{field}" if saved_as else strip_wrappers(key)

    own = module.state_dict()
    own_keys = {
        saved_key(key): key
        for key, value in own.items()
        if isinstance(value, Tensor) and _field(key) not in LAYER_COUNTERS
    }
    if not own_keys:
        raise InputError(f"the network has no weights to take from {saved.path}. {advice}")
    needed = {key: own[own_key] for key, own_key in own_keys.items()}
    parameters = [saved_key(key) for key, _ in module.named_parameters() if key in own]
    weights = _WeightSets(saved, needed, parameters).choose(advice)
    with InputError.explaining(f"the weights in {saved.path} cannot be loaded", RuntimeError):
        module.load_state_dict(own | {own_keys[key]: tensor for key, tensor in weights.items()})


def strip_wrappers(key: str) -> str:
    """A key without the parts that PyTorch's wrappers, such as DataParallel, add at any depth."""
    return re.sub(r"\b(module|_orig_mod|_(fsdp|checkpoint)_wrapped_module)\.", "", key)


def _as_key(prefix: str) -> str:
    """A prefix as the user writes it in `weights_key`."""
    return prefix.removesuffix(".") or TOP


# Reading


def _unpickle(path: Path) -> object:
    """What `torch.save` wrote, on the CPU, with a `_StandIn` for each object of a foreign class."""
    with path.open("rb") as file, _safe_globals_lock, warnings.catch_warnings(action="ignore"):
        # PyTorch's own messages advise the unsafe way to load, so they are not passed on.
        try:
            stand_ins = dict.fromkeys(_pickled_globals(file), _StandIn) | _SPECIAL_STAND_INS
            file.seek(0)
            with torch.serialization.safe_globals([(v, k) for k, v in stand_ins.items()]):
                return torch.load(file, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, TypeError, ValueError) as error:
            if "torchscript checkpoint" in str(error):
                raise InputError(
                    f"{path} is TorchScript, which is code and is not run. {SAVE_AGAIN}"
                ) from error
            if isinstance(error, pickle.UnpicklingError | TypeError) or "subclass" in str(error):
                raise InputError(
                    f"{path} holds something that PyTorch cannot read without running its code, "
                    "such as a pickle protocol above 2, a subclass of Tensor, or an nn.Module "
                    f"in a file from before PyTorch 1.6. {SAVE_AGAIN}"
                ) from error
            raise


def _pickled_globals(file: BinaryIO) -> Collection[str]:
    """The classes and functions that the file names, found without unpickling it."""
    start = file.read(2)
    file.seek(0)
    if start == b"PK":
        return torch.serialization.get_unsafe_globals_in_checkpoint(file)
    if not start.startswith(pickle.PROTO):
        raise ValueError("it is neither a zip archive nor a pickle")
    # The public function refuses the format from before PyTorch 1.6. Such a file has three short
    # pickles and then the checkpoint's.
    scan = torch._weights_only_unpickler.get_globals_in_pkl
    return {name for _ in range(4) for name in scan(file)}


class _CountsAsDict(type):
    """PyTorch sets the items of a pickled dict only if its type equals `dict` or `OrderedDict`.

    A class's name does not show whether it is a dict, as EasyDict is, so any stand-in may be one.
    """

    __hash__ = type.__hash__

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is dict


class _StandIn(list[object], metaclass=_CountsAsDict):
    """Stands for any class or function. It keeps items and attributes, and does nothing else."""

    fields: dict[Any, Any]  # a dict's items and an object's attributes
    __hash__ = object.__hash__  # type: ignore[assignment]  # an enum may be a key

    def __new__(cls, *arguments: object) -> "_StandIn":
        self = super().__new__(cls)
        self.fields = {}
        return self

    def __init__(self, *arguments: object) -> None:
        for argument in arguments:  # some kinds of dict are pickled as a call with their items
            self.__setstate__(argument)

    def __setitem__(self, key: Any, value: object) -> None:
        self.fields[key] = value

    def __setstate__(self, state: object) -> None:
        if isinstance(state, Mapping):
            self.fields.update(state)


_SPECIAL_STAND_INS: dict[str, Any] = {
    "yolo_deploy.StandIn": _StandIn,  # always listed, so that the result of `getattr` is allowed
    "builtins.getattr": lambda owner, name: _StandIn,  # how pickle names a class inside a class
    "collections.deque": lambda *arguments: [],  # an older PyTorch appends only to a plain list
}


def _flatten(loaded: object, path: Path) -> tuple[StateDict, dict[str, str]]:
    """Every tensor by its dotted key, and for each key the prefix of the dict that held it."""
    tensors: StateDict = {}
    holders: dict[str, str] = {}
    visits: Counter[int] = Counter()
    waiting = deque([("", loaded, {id(loaded)})])
    while waiting:
        prefix, holder, parents = waiting.popleft()
        for name, value in _contents(holder).items():
            if isinstance(value, Tensor):
                key = prefix + strip_wrappers(str(name))
                if tensors.setdefault(key, value) is not value:
                    raise InputError(f"{path} holds {key} twice, with and without `module.`")
                holders[key] = prefix
            # A config's nodes point back at their parents.
            elif isinstance(value, dict | list | tuple) and id(value) not in parents:
                visits[id(value)] += 1
                if visits[id(value)] <= MAX_VISITS:
                    waiting.append((f"{prefix}{name}.", value, parents | {id(value)}))
    return tensors, holders


def _contents(value: object) -> Mapping[Any, object]:
    """What a loaded value holds, by key, index or attribute. For a module, its state dict."""
    if isinstance(value, _StandIn):
        if value.fields.keys() >= {"_parameters", "_buffers", "_modules"}:
            return _module_state(value.fields)
        return dict(enumerate(value)) | value.fields
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return value if isinstance(value, Mapping) else {}


def _module_state(attributes: Mapping[str, Any]) -> dict[str, object]:
    """What `state_dict()` would give for a pickled module that has these attributes."""
    unsaved = attributes.get("_non_persistent_buffers_set", ())
    state = dict(_contents(attributes["_parameters"]))
    buffers = _contents(attributes["_buffers"])
    state |= {key: buffer for key, buffer in buffers.items() if key not in unsaved}
    for name, child in _contents(attributes["_modules"]).items():
        state |= {f"{name}.{key}": value for key, value in _contents(child).items()}
    return state


# Matching


class _WeightSets:
    """The sets of tensors in a checkpoint that could be one network's weights, by prefix.

    `needed` is the network's own state, under the keys that the checkpoint would use, and
    `parameters` lists the trained ones among those keys in order.
    """

    def __init__(self, saved: CheckpointTensors, needed: StateDict, parameters: list[str]) -> None:
        self.saved, self.needed = saved, needed
        self.matches = self._matches_by_prefix()
        self.complete = {
            prefix: state
            for prefix, state in self.matches.items()
            if len(state) == len(needed) and not self._wrong_shapes(state)
        }
        self.averages = self._averages(parameters) if self.complete else {}
        self.claimed = _full_keys(self.complete) | _full_keys(self.averages)

    def choose(self, advice: str) -> StateDict:
        """The only set that fits. Raises `InputError` if there is none, or several that differ."""
        # An average takes the batch norm statistics that it lacks from the first complete set.
        first = next(iter(self.complete.values()), {})
        sets = self.complete | {prefix: first | state for prefix, state in self.averages.items()}
        candidates = self.saved.candidates(sets)
        usable = [prefix for prefix in self.complete if not self._problems(prefix)]
        if usable:
            usable += self.averages
        prefix = next((prefix for prefix in candidates if prefix in usable), None)
        if prefix is None:
            raise InputError(f"{self._describe_closest()} {advice}")
        if not all(_equal(sets[prefix], sets[other]) for other in candidates):
            raise self.saved.several_sets_error(candidates)
        if prefix in self.complete and (left := self._leftovers(prefix)):
            log.info("Took the weights under %s, and left %s", _as_key(prefix), listed(left))
        return sets[prefix]

    def _matches_by_prefix(self) -> dict[str, StateDict]:
        """The saved tensors whose keys end in one of the network's, grouped by what precedes it."""
        matches: dict[str, StateDict] = defaultdict(dict)
        for key, tensor in self.saved.tensors.items():
            for start in (0, *(index + 1 for index, letter in enumerate(key) if letter == ".")):
                if key[start:] in self.needed:
                    matches[key[:start]][key[start:]] = tensor
        return dict(matches)

    def _averages(self, parameters: list[str]) -> dict[str, StateDict]:
        """Sets that hold only the trained parameters, by name or as a list, as many an EMA does."""
        in_complete = _full_keys(self.complete)
        averages = {
            prefix: state
            for prefix, state in self.matches.items()
            if len(state) < len(self.needed) and state.keys() >= set(parameters[-1:])
            # A block inside a complete set may repeat the name of the network's last layer.
            if in_complete.isdisjoint(prefix + key for key in state)
        }
        lists = [prefix for key, prefix in self.saved.holders.items() if key == f"{prefix}0"]
        for prefix in lists:
            if len(tensors := self.saved.under(prefix)) == len(parameters):
                averages[prefix] = dict(zip(parameters, tensors.values(), strict=True))
        return {p: state for p, state in averages.items() if not self._wrong_shapes(state)}

    def _problems(self, prefix: str) -> dict[str, list[str]]:
        """The keys that are missing, unused or of the wrong shape under this prefix."""
        state = self.saved.under(prefix)
        leftovers = self._leftovers(prefix)
        problems = {
            "missing": [key for key in self.needed if key not in state],
            # A wrapper may keep a loss's class weights. A layer there may run after the network.
            "unused": [key for key in leftovers if key.startswith(prefix) or self._is_layer(key)],
            "of the wrong shape": self._wrong_shapes(state),
        }
        return {kind: keys for kind, keys in problems.items() if keys}

    def _leftovers(self, prefix: str) -> list[str]:
        """The keys that share a dict with this set, and are neither in a set nor bookkeeping."""
        own = {prefix + key for key in self.needed} & self.saved.tensors.keys()
        holders = {self.saved.holders[key] for key in own} or {prefix}
        return [
            key
            for key, holder in self.saved.holders.items()
            if holder in holders or (len(holders) > 1 and self._is_layer(key))
            if key not in own and key not in self.claimed and not self._is_bookkeeping(key)
            if key.startswith(prefix) or self.saved.allows(key)
        ]

    def _describe_closest(self) -> str:
        """Say what is wrong with the set that has the most of the network's keys."""
        saved = self.saved
        holders = [holder for key, holder in saved.holders.items() if self._is_layer(key)]
        prefixes = filter(saved.allows, [*self.matches, *holders, saved.chosen or ""])
        prefix = max(prefixes, key=lambda prefix: len(self.matches.get(prefix, ())))
        problems = self._problems(prefix)
        where = f"{saved.path}, under {_as_key(prefix)}," if prefix else saved.path
        details = "; ".join(f"{kind}: {listed(keys)}" for kind, keys in problems.items())
        message = f"the weights in {where} do not fit the network. {details}."
        if any("parametrizations." in key for key in problems.get("unused", ())):
            return f"{message} {PARAMETRIZED}"
        if problems.keys() != {"unused"} or any(k.startswith(prefix) for k in problems["unused"]):
            return message
        choice = option("weights_key", _as_key(prefix))
        return f"{message} If those are no part of the network, give {choice}."

    def _wrong_shapes(self, state: StateDict) -> list[str]:
        return [
            f"{key} {list(state[key].shape)} for {list(own.shape)}"
            for key, own in self.needed.items()
            if key in state and not nn.parameter.is_lazy(own) and state[key].shape != own.shape
        ]

    def _is_bookkeeping(self, key: str) -> bool:
        """Whether this is a counter or a metric. Any other single number may have been learnt."""
        tensor, name = self.saved.tensors[key], _field(key)
        is_metric = not METRIC_WORDS.isdisjoint(name.lower().split("_"))
        is_count = not tensor.is_floating_point()
        return name in BOOKKEEPING or (tensor.numel() == 1 and (is_metric or is_count))

    def _is_layer(self, key: str) -> bool:
        """Whether this is the weight of a convolution or a linear layer."""
        return _field(key) == "weight" and self.saved.tensors[key].ndim > 1


def _full_keys(sets: dict[str, StateDict]) -> set[str]:
    return {prefix + key for prefix, state in sets.items() for key in state}


def _equal(state: StateDict, other: StateDict) -> bool:
    return state is other or all(torch.equal(state[key], other[key]) for key in state)


def _field(key: str) -> str:
    """The last part of a key, such as `weight`."""
    return key.rpartition(".")[2]
