"""Building the network that `--model` names."""

import importlib
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType

import torch
from torch import nn

from yolo_deploy.errors import InputError
from yolo_deploy.files import require_file
from yolo_deploy.networks.project import PACKAGE_PREFIX, OutsidePackage, Project


def build_user_module(reference: str, arguments: Mapping[str, object]) -> nn.Module:
    """Run the user's code for `FILE.py:NAME` or `package.module:NAME`, with these arguments.

    Raises `InputError`, with the user's own line, if importing or calling it fails.
    """
    source, _, name = (part.strip() for part in reference.rpartition(":"))
    is_file = source.lower().endswith(".py")
    if not (_is_dotted_name(name) and (is_file or _is_dotted_name(source))):
        raise InputError(f"--model takes FILE.py:NAME or package.module:NAME, not {reference!r}")
    with _undisturbed(source):
        project, module = _import_file(source) if is_file else _import_module(source)
        made: object = module
        for part in name.split("."):
            made = getattr(made, part, None)
        if not callable(made):
            raise InputError(f"{source} defines no class or function named {name}")
        if arguments or not isinstance(made, nn.Module):
            try:
                with project.lending_names():
                    made = made(**arguments)
            except MemoryError:
                raise
            except (Exception, SystemExit) as error:
                raise InputError(
                    f"calling {name} failed (--model-arg KEY=VALUE sets arguments): "
                    + describe(error)
                ) from error
    if not isinstance(made, nn.Module):
        raise InputError(f"{name} returned {type(made).__name__}, not a torch.nn.Module")
    return made


def describe(error: BaseException) -> str:
    """An exception from the user's code, and the last line of theirs that it passed through."""
    text = f"{type(error).__name__}: {str(error).strip()}"
    text = re.sub(rf"{PACKAGE_PREFIX}\d+\.", "", text)
    packages, own_package = Path(torch.__file__).parents[1], Path(__file__).parents[1]
    libraries = (f"{packages}{os.sep}", f"{own_package}{os.sep}", sysconfig.get_path("stdlib"))
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if frame.line and not frame.filename.startswith(libraries):
            return f"{text} ({Path(frame.filename).name}, line {frame.lineno}: {frame.line})"
    return text


def _is_dotted_name(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def _import_module(name: str) -> tuple[Project, ModuleType]:
    project = Project(Path.cwd(), [Path.cwd() / "src"])
    try:
        with project.lending_names():
            return project, project.import_module(name)
    except MemoryError:
        raise
    except (Exception, SystemExit) as error:
        raise _import_failure(name, [error]) from error


def _import_file(source: str) -> tuple[Project, ModuleType]:
    """Import it from each folder that its author may have started Python in, until one works."""
    require_file(Path(source).expanduser())
    file = Path(source).expanduser().resolve()
    homes = _homes(file)
    errors: list[BaseException] = []
    for home in homes:
        project = Project(home, [other for other in homes if other != home])
        try:
            with project.lending_names():
                return project, project.import_file(file)
        except MemoryError:
            raise
        except (Exception, SystemExit) as error:
            errors.append(error)
    raise _import_failure(source, errors) from errors[0]


def _homes(file: Path) -> list[Path]:
    """The folders from the file's own up to its package's parent or ours, the likeliest first."""
    here = Path.cwd().resolve()
    folders = list(file.parents)
    outside_package = next(
        folder for folder in folders if folder == here or not (folder / "__init__.py").exists()
    )
    highest = here if here in folders else outside_package
    if (highest / "__init__.py").exists():
        highest = highest.parent
    reachable = folders[: folders.index(highest) + 1]
    homes = dict.fromkeys([outside_package, *reversed(reachable)])
    return [home for home in homes if "." not in "".join(file.parent.relative_to(home).parts)]


def _import_failure(source: str, errors: list[BaseException]) -> InputError:
    telling = [error for error in errors if not isinstance(error, OutsidePackage)] or errors
    causes = "; or, from another folder, ".join(dict.fromkeys(map(describe, telling)))
    advice = ""
    if any(isinstance(error, ImportError) for error in telling):
        advice = ". Run from the project's root, with the packages that it needs installed."
    return InputError(f"importing {source} failed: {causes}{advice}")


@contextmanager
def _undisturbed(source: str) -> Iterator[None]:
    """Hide our command line from the user's code, and our output and settings too."""
    importlib.invalidate_caches()
    argv, dtype = sys.argv, torch.get_default_dtype()
    sys.argv = [source]
    try:
        with chdir("."), redirect_stdout(sys.stderr), torch.enable_grad():
            yield
    finally:
        sys.argv = argv
        torch.set_default_dtype(dtype)
