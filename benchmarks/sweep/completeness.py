"""Find the public names, commands and formats that have no benchmark case."""

import importlib
import inspect
import pkgutil
from collections.abc import Iterator
from functools import cached_property
from types import ModuleType

from case import BenchmarkCase
from cases import FORMATS

import widrow

# These only store or describe results, so they need no case.
EXEMPT_CLASSES = {"Cancellation", "Comparison", "Enhancement", "Equalization", "Filter", "LearningCurve", "Recording"}
EXEMPT_METHODS = {"as_c", "as_dict", "boundary", "reset", "score", "text"}


def find_uncovered_names(cases: list[BenchmarkCase]) -> list[str]:
    """Return the names with no case. An inherited method needs one case in total; each class needs at least one."""
    covered_names = {case.name.split()[0] for case in cases}
    covered_methods = {get_method(*name.split(".")) for name in covered_names if "." in name}
    missing = []
    for name in widrow.__all__:
        public_object = getattr(widrow, name)
        if inspect.isclass(public_object):
            missing += [
                f"{name}.{member}"
                for member in iter_benchmarked_methods(public_object)
                if get_method(name, member) not in covered_methods
            ]
            if name in EXEMPT_CLASSES or issubclass(public_object, Exception):
                continue
        if name not in {covered.split(".")[0] for covered in covered_names}:
            missing.append(name)
    covered_commands = {case.name.split()[1] for case in cases if case.name.startswith("widrow ")}
    missing += [
        f"widrow {name}"
        for name, module in iter_submodules("cli")
        if name not in covered_commands and hasattr(module, name)
    ]
    covered_formats = {file_format.module for file_format in FORMATS}
    missing += [
        f"read {name}"
        for name, module in iter_submodules("io")
        if name not in covered_formats and hasattr(module, "open_file")
    ]
    return missing


def get_method(class_name: str, name: str) -> object:
    return inspect.getattr_static(getattr(widrow, class_name), name)


def iter_benchmarked_methods(cls: type) -> Iterator[str]:
    for name, member in inspect.getmembers(cls, inspect.isroutine):
        if isinstance(member, cached_property):  # inspect.isroutine also accepts these
            continue
        if (
            name[0] != "_"
            and name not in EXEMPT_METHODS
            and str(getattr(member, "__module__", "")).startswith("widrow")
        ):
            yield name


def iter_submodules(package: str) -> Iterator[tuple[str, ModuleType]]:
    for module_info in pkgutil.iter_modules(importlib.import_module(f"widrow.{package}").__path__):
        yield module_info.name, importlib.import_module(f"widrow.{package}.{module_info.name}")
