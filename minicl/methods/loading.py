"""A user's own method, named as `file.py:Class` or `package.module:Class`."""

import importlib
import os
import sys
from collections.abc import Collection
from dataclasses import MISSING
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from inspect import Parameter, signature
from pathlib import Path
from types import ModuleType
from typing import Any

from ..messages import MiniclError
from ..utils.keywords import Keyword, keywords_of, options_class
from ..utils.options import flag
from .base import Method
from .registry import OPTIONS

USERS_FILES: set[str | None] = (
    set()
)  # those imported here, so that an error in one can be told from ours


def is_own(method: Any) -> bool:
    return isinstance(method, str) and (":" in method or method.endswith(".py"))


def import_method(place: str) -> type[Method]:
    source, _, name = place.rpartition(":")
    if not source or not name.isidentifier():
        raise MiniclError(
            f"--method {place} names no class. Write file.py:Class, or package.module:Class."
        )
    module = (
        import_file(Path(source).expanduser()) if source.endswith(".py") else import_by_name(source)
    )
    classes = {key: value for key, value in vars(module).items() if isinstance(value, type)}
    if name not in classes:
        own = [
            key
            for key, cls in classes.items()
            if issubclass(cls, Method) and cls.__module__ == module.__name__
        ]
        raise MiniclError(
            f"{source} has no class {name}. Its methods are: {', '.join(own) or 'none'}."
        )
    if not issubclass(classes[name], Method):
        raise MiniclError(
            f"{name} in {source} is not a method. Make it a subclass of minicl.Method."
        )
    USERS_FILES.add(getattr(sys.modules.get(classes[name].__module__), "__file__", None))
    return classes[name]


def import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise MiniclError(f"The method's file {path} does not exist.")
    spec = spec_from_file_location(f"minicl_method_{path.stem}", path.resolve())
    assert spec and spec.loader
    add_to_path(path.resolve().parent)  # so that it can import the files beside it
    sys.modules[spec.name] = module = module_from_spec(spec)
    USERS_FILES.add(spec.origin)
    spec.loader.exec_module(module)
    return module


def import_by_name(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise MiniclError(f"{name} is neither a .py file nor a module's name.")
    add_to_path(Path(os.getcwd()))
    try:
        spec = find_spec(name)
        USERS_FILES.add(spec.origin if spec else None)
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module is there, and lacks something itself
        raise MiniclError(
            f"There is no module {name} here or installed. For a file, write file.py:Class."
        ) from None


def add_to_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def own_keywords(cls: type[Method], taken: Collection[str]) -> dict[str, Keyword]:
    """The class's keywords that are not minicl's own options, inherited with a constructor."""
    keywords = {
        name: keyword for name, keyword in keywords_of(cls).items() if OPTIONS.get(name) != keyword
    }
    for name in keywords:
        if name in taken:
            raise MiniclError(
                f"The keyword {name} of {cls.__name__} clashes with minicl's {flag(name)}. Rename it."
            )
    return keywords


def build_method(cls: type[Method], values: dict[str, Any], taken: Collection[str] = ()) -> Method:
    """Checks the values, which are named as options, and makes the method."""
    own_keywords(cls, taken)
    keywords = keywords_of(cls)
    checked = vars(options_class(cls.__name__, {name: keywords[name] for name in values})(**values))
    for name, keyword in keywords.items():
        if keyword.default is MISSING and name not in values:
            raise MiniclError(f"{cls.__name__} needs {flag(name)}.")
    given = {keywords[name].name: value for name, value in checked.items()}
    for name, parameter in list(signature(cls.__init__).parameters.items())[1:]:
        is_named = parameter.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        if is_named and parameter.default is Parameter.empty and name not in given:
            raise MiniclError(
                f"{cls.__name__} needs {name}, which no flag can give. Give it a default, or a type."
            )
    return cls(**given)
