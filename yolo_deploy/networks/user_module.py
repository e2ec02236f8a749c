"""Importing the user's own code, which options such as `model` name as `FILE.py:NAME`.

The project's folders are first on `sys.path` while its code is imported and the network is built.
Afterwards its modules leave `sys.modules`, so the next project can have a `model.py` of its own.
"""

import importlib.util
import os
import re
import sys
import sysconfig
import textwrap
import threading
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import chdir, contextmanager, redirect_stdout
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from yolo_deploy.errors import InputError, listed, option
from yolo_deploy.files import require_file
from yolo_deploy.networks.plain import copy_module, unwrapped

# PyTorch and its neighbours import these at any moment, so a project's folder never replaces one.
RESERVED_NAMES = sys.stdlib_module_names | {
    "__main__", "numpy", "onnx", "onnx_ir", "onnxruntime", "onnxscript", "PIL", "safetensors",
    "sympy", "torch", "triton", "yaml", "yolo_deploy",
}  # fmt: skip
FOLDER_PACKAGE = "model_folder"  # the package of a file whose own folder cannot be imported by name

# What PyTorch says when code asks for a GPU that is not there, or mixes it with the CPU.
NO_GPU = re.compile(
    r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|NVIDIA driver .* too old|"
    r"Cannot initialize CUDA|Cannot access accelerator|torch\.cuda\.\w+ not available|"
    r"from the 'CUDA' backend|not linked with support for cuda|CUDA driver version is insufficient"
)
LONGEST_ERROR = 600  # characters
MIXED_DEVICES = re.compile(r"same device.*cuda|type \((torch\.cuda\.|CUDA).* the same", re.DOTALL)
STAY_ON_DEVICE = (
    "The network is checked and traced on the CPU, so `forward` must stay on its input's device: "
    'write `.to(x.device)` and `device=x.device` in place of `.cuda()` and `"cuda"`.'
)

_import_lock = threading.RLock()  # all threads share `sys.path` and `sys.modules`


@contextmanager
def build_user_module(
    reference: str | Callable[..., object], arguments: Mapping[str, object]
) -> Iterator[nn.Module]:
    """Yield the network that a callable, `FILE.py:NAME` or `package.module:NAME` builds.

    Run the network once inside the block. If `forward` imports one of the project's modules, that
    is an error, since later it could silently get another module of the same name, or none.

    Raises `InputError`, with the user's own line, if importing or calling the code fails.
    """
    if callable(reference):
        name = getattr(reference, "__name__", type(reference).__name__)
        # The callable may be, or may return, a network that the caller goes on using.
        yield copy_module(unwrapped(_build(UserCode(reference, name, None, []), arguments)))
        return
    with _import_lock:
        with imported(reference, "model") as code:
            module = _build(code, arguments)
        with _refusing_late_imports(code.folders, code.file):
            yield module


class UserCode(NamedTuple):
    """A class or function of the user's, and where it came from."""

    function: Callable[..., Any]
    name: str
    file: Path | None  # None if it was named by its module
    folders: list[Path]  # those that were put on `sys.path`


@contextmanager
def imported(reference: str, option_name: str) -> Iterator[UserCode]:
    """Import `FILE.py:NAME` or `package.module:NAME`. Its project is at hand inside the block.

    Raises `InputError`, with the user's own line, if the import fails.
    """
    location, _, name = (part.strip() for part in reference.rpartition(":"))
    if location.lower().endswith(".py") and _is_dotted_name(name):
        require_file(Path(location).expanduser())
        file = Path(location).expanduser().resolve()
        search_paths = _search_paths(file)
    elif _is_dotted_name(location) and _is_dotted_name(name):
        file = None
        search_paths = [[Path.cwd().resolve(), Path.cwd().resolve() / "src"]]
    else:
        raise InputError(
            f"{option(option_name)} takes FILE.py:NAME or package.module:NAME, not {reference!r}"
        )

    errors: list[BaseException] = []
    with _import_lock:
        for folders in search_paths:
            with _settings_restored(location), _project_on_path(folders, file):
                try:
                    code = _import_file(file, folders[0]) if file else import_module(location)
                except MemoryError:
                    raise
                except (Exception, SystemExit) as error:
                    errors.append(error)
                    continue
                yield UserCode(_find(code, location, name), name, file, folders)
                return
    raise _import_error(location, errors, search_paths[0]) from errors[0]


def describe_error(error: BaseException) -> str:
    """An exception from the user's code, and the last line of theirs that it passed through.

    If the cause is that the code assumes a GPU, this also says what to change.
    """
    advice = gpu_advice(error)
    return f"{_with_line(error)}. {advice.removesuffix('.')}" if advice else _with_line(error)


def gpu_advice(error: BaseException) -> str | None:
    """What to change, if this exception comes from code that assumes a GPU."""
    if "deserialize object on" in str(error):
        return (
            'The file was saved on a GPU that is not here: give `torch.load` `map_location="cpu"`.'
        )
    if NO_GPU.search(str(error)):
        return (
            'The code assumes a GPU, and PyTorch has none here: remove `.cuda()` and `"cuda"`, or '
            "use them only if `torch.cuda.is_available()`. Inside `forward`, use `x.device`."
        )
    if MIXED_DEVICES.search(str(error)):
        return f"The code assumes a GPU. {STAY_ON_DEVICE}"
    return None


def _with_line(error: BaseException) -> str:
    # A wrong state dict lists every key, which would bury the line.
    text = f"{type(error).__name__}: {textwrap.shorten(str(error), LONGEST_ERROR)}"
    packages, own_package = Path(torch.__file__).parents[1], Path(__file__).parents[1]
    libraries = (f"{packages}{os.sep}", f"{own_package}{os.sep}", sysconfig.get_path("stdlib"))
    for call in reversed(traceback.extract_tb(error.__traceback__)):
        if call.line and not call.filename.startswith(libraries):
            return f"{text} ({Path(call.filename).name}, line {call.lineno}: {call.line})"
    return text


def _is_dotted_name(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def _search_paths(file: Path) -> list[list[Path]]:
    """The folders to put on `sys.path`, for each place where the author may have started Python.

    Those places run from the file's own folder up to the current one, or to the parent of the
    file's package. The likeliest comes first, and each brings the places above it, from
    the highest down.
    """
    here = Path.cwd().resolve()
    parents = list(file.parents)
    outside_package = next(f for f in parents if f == here or not (f / "__init__.py").exists())
    highest = here if here in parents else outside_package
    if (highest / "__init__.py").exists():
        highest = highest.parent
    places = parents[: parents.index(highest) + 1]
    roots = list(dict.fromkeys([outside_package, *reversed(places)]))
    if _has_relative_import(file):  # so its folder is a package, even without an __init__.py
        roots.sort(key=lambda root: root == file.parent)
    return [[root, *reversed(places[places.index(root) + 1 :])] for root in roots]


def _has_relative_import(file: Path) -> bool:
    return bool(re.search(rb"^\s*from\s+\.", file.read_bytes(), re.MULTILINE))


def _import_file(file: Path, root: Path) -> ModuleType:
    """Import a file under the name that it has when Python starts in `root`."""
    parts = file.relative_to(root).with_suffix("").parts
    has_no_name = "." in file.stem or file.stem in (*RESERVED_NAMES, "__init__")
    if root == file.parent and (has_no_name or _has_relative_import(file)):
        sys.modules[FOLDER_PACKAGE] = _package(FOLDER_PACKAGE, [root])
        name = f"{FOLDER_PACKAGE}.{file.stem.replace('.', '_')}"
        spec = importlib.util.spec_from_file_location(name, file)
        if spec and spec.loader:
            sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[name])
    else:
        name = ".".join(parts).removesuffix(".__init__")
    code = import_module(name)
    if _locations(code.__spec__) not in ([file], [file.parent]):
        raise ImportError(f"the name {name} belongs to {code}")
    return code


def _package(name: str, folders: Iterable[Path]) -> ModuleType:
    """A package without an `__init__.py`, whose modules are the files in these folders."""
    spec = ModuleSpec(name, None, is_package=True)
    spec.submodule_search_locations = [str(folder) for folder in folders]
    return importlib.util.module_from_spec(spec)


def _find(code: ModuleType, location: str, name: str) -> Callable[..., Any]:
    found: object = code
    for part in name.split("."):
        found = getattr(found, part, None)
    if not callable(found):
        raise InputError(f"{location} defines no class or function named {name}")
    return found


def _build(code: UserCode, arguments: Mapping[str, object]) -> nn.Module:
    """Call the class or function. A ready-made network is taken as it is."""
    found, name = code.function, code.name
    if isinstance(found, nn.Module) and not arguments:
        return found
    try:
        module = found(**arguments)
    except MemoryError:
        raise
    except (Exception, SystemExit) as error:
        hint = "" if gpu_advice(error) else f" ({option('model_args')} sets its arguments)"
        raise InputError(f"calling {name} failed{hint}: {describe_error(error)}") from error
    if not isinstance(module, nn.Module):
        raise InputError(f"{name} returned {type(module).__name__}, not a torch.nn.Module")
    return module


def _import_error(location: str, errors: list[BaseException], folders: list[Path]) -> InputError:
    causes = "; or, from another folder, ".join(dict.fromkeys(map(describe_error, errors)))
    message = f"importing {location} failed: {causes}."
    if any(isinstance(error, ImportError) for error in errors):
        message += " Run from the project's root, with the packages that it needs installed."
    reserved = sorted(_top_level_specs(folders).keys() & RESERVED_NAMES)
    if mentioned := [name for name in reserved if f"'{name}" in causes]:
        message += (
            f" The name {listed(mentioned)} belongs to a library, so the project's own module of "
            "that name cannot be imported. If the network needs that module, rename it."
        )
    return InputError(message)


@contextmanager
def _settings_restored(location: str) -> Iterator[None]:
    """Hide our command line from the user's code, and undo its changes to global settings."""
    argv, dtype = sys.argv, torch.get_default_dtype()
    sys.argv = [location]
    try:
        with chdir("."), redirect_stdout(sys.stderr), torch.enable_grad():
            yield
    finally:
        sys.argv = argv
        torch.set_default_dtype(dtype)


# Keeping the project's modules apart from everyone else's


@contextmanager
def _refusing_late_imports(folders: list[Path], file: Path | None) -> Iterator[None]:
    """Raise `InputError` if the block imports a module that only the project's folders offer."""
    with _project_on_path(folders, file):
        loaded = set(sys.modules)
        yield
        new = {name: sys.modules[name] for name in sys.modules.keys() - loaded}
    for name, module in sorted(new.items()):
        own = _locations(getattr(module, "__spec__", None))
        if own and _is_inside(own[0], folders) and not _is_installed(own[0]):
            top = name.partition(".")[0]
            later = sys.modules[top].__spec__ if top in sys.modules else PathFinder.find_spec(top)
            if not _is_inside(own[0], _locations(later)):
                raise InputError(
                    f"`forward` imports the project's module {name}, which is at hand only while "
                    "the network is built. Move that import to the top of the file."
                )


@contextmanager
def _project_on_path(folders: list[Path], file: Path | None) -> Iterator[None]:
    """Put the folders first on `sys.path`, and afterwards forget what was imported from them.

    Some of the project's names may mean another module to the rest of the process, such as the
    caller's own `utils`. Inside the block they mean the project's. The folder of `file` comes last,
    so that the file's neighbours are at hand and hide no library.
    """
    importlib.invalidate_caches()
    specs = _top_level_specs(folders)
    clashing = [name for name in specs.keys() - RESERVED_NAMES if _clashes(specs[name])]
    last = [file.parent] if file and file.parent not in folders else []
    plain_folders = {name for name in specs.keys() - RESERVED_NAMES if not specs[name].origin}
    clashing += plain_folders.intersection(_top_level_specs(last))
    # Python would prefer any other module of the name to a folder that has no __init__.py.
    replacements: dict[str, ModuleType | None] = {
        name: _package(name, _locations(specs[name])) for name in clashing if not specs[name].origin
    }
    for name in (specs.keys() & RESERVED_NAMES) - sys.modules.keys():
        if not importlib.util.find_spec(name):
            replacements[name] = None  # or PyTorch would take a `triton/` folder for the library
        elif specs[name].origin:
            import_module(name)

    with _replaced_modules(replacements, hidden=[*clashing, FOLDER_PACKAGE]):
        path, loaded = sys.path, sys.modules.keys() - replacements.keys()
        sys.path = [*map(str, folders), *path, *map(str, last)]
        try:
            yield
        finally:
            sys.path = path
            for name in {key.split(".")[0] for key in sys.modules.keys() - loaded} - loaded:
                _forget_if_from_project(name, folders)


def _top_level_specs(folders: list[Path]) -> dict[str, ModuleSpec]:
    """The modules and packages that these folders offer to an `import`, by name."""
    entries = [entry for folder in folders for entry in folder.glob("*")]
    names = {entry.stem for entry in entries if entry.suffix == ".py" or entry.is_dir()}
    path = [str(folder) for folder in folders]
    specs = [PathFinder.find_spec(name, path) for name in names if name.isidentifier()]
    return {spec.name: spec for spec in specs if spec}


def _clashes(own: ModuleSpec) -> bool:
    """Whether the name of one of the project's modules already means a different module."""
    others = [getattr(module, "__spec__", None) for module in _loaded([own.name]).values()]
    if not others:
        if not (importable := importlib.util.find_spec(own.name)):
            return False
        others = [importable]
    ours = _locations(own)
    theirs = [location for spec in others for location in _locations(spec)]
    if theirs and all(_is_inside(location, ours) for location in theirs):
        return False
    if own.origin:
        return True
    # A plain folder, such as `wandb/`, does not replace an installed library or count without code.
    return not any(map(_is_installed, theirs)) and any(any(f.rglob("*.py")) for f in ours)


def _forget_if_from_project(name: str, folders: list[Path]) -> None:
    """Take a new top-level module and its submodules out of `sys.modules`, if not a library."""
    modules = _loaded([name])
    outermost = modules[min(modules)]  # a package that failed to import leaves only submodules
    locations = _locations(getattr(outermost, "__spec__", None))
    if not locations or any(map(_is_installed, locations)):
        return
    _unload([name])
    # The project may have added to `sys.path` itself, so its code can lie outside its folders.
    is_outside = not _is_inside(locations[0], folders)
    if is_outside and _locations(importlib.util.find_spec(name)) == locations:
        sys.modules.update(modules)
        return
    for module in filter(None, modules.values()):
        vars(module).setdefault("print", _print_to_stderr)


def _print_to_stderr(*values: object, file: Any = None, **options: Any) -> None:
    """The `print` that a project's `forward` calls, since stdout may be carrying JSON."""
    print(*values, file=file or sys.stderr, **options)


@contextmanager
def _replaced_modules(
    replacements: Mapping[str, ModuleType | None], hidden: Collection[str] = ()
) -> Iterator[None]:
    """For the block, replace or hide these top-level modules. None makes an import fail."""
    names = {*replacements, *hidden}
    originals = _unload(names)
    sys.modules.update(replacements)  # type: ignore[arg-type]
    try:
        yield
    finally:
        _unload(names)
        sys.modules.update(originals)


def _loaded(names: Collection[str]) -> dict[str, ModuleType]:
    """The entries of `sys.modules` for these top-level modules and their submodules."""
    return {key: value for key, value in sys.modules.copy().items() if key.split(".")[0] in names}


def _unload(names: Collection[str]) -> dict[str, ModuleType]:
    return {key: sys.modules.pop(key) for key in _loaded(names)}


def _locations(spec: ModuleSpec | None) -> list[Path]:
    """A package's folders, or a module's file. A built-in module has neither."""
    if not spec:
        return []
    files = [spec.origin] if spec.origin and spec.has_location else []
    return [Path(place).resolve() for place in spec.submodule_search_locations or files]


def _is_inside(location: Path, folders: list[Path]) -> bool:
    return any(map(location.is_relative_to, folders))


def _is_installed(location: Path) -> bool:
    """Whether a module comes with Python or from a package manager."""
    in_standard_library = location.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())
    return in_standard_library or not {"site-packages", "dist-packages"}.isdisjoint(location.parts)
