"""Finds the user's own functions, which a scenario names like `my_module:function`."""

import importlib
import inspect
import os
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cloudpickle

from orchestrator.console import one_line
from orchestrator.errors import InputError

_OURS = str(Path(__file__).parent)
_lent: dict[str, Callable[..., Any]] = {}


@contextmanager
def looked_up(key: str, name: str) -> Iterator[tuple[Any, str]]:
    """What `name` stands for, and its folder. Within the block, its errors become ours.

    That folder is searched last, so that nothing in it hides a library that we use.
    """
    module, _, function = name.rpartition(":")
    if name not in _lent and not (module and function.isidentifier()):
        raise InputError(f'{key} must be like my_module:function, not "{one_line(name)}".')
    is_file = module.endswith(".py")
    sys.path.append(folder := os.path.abspath(Path(module).parent if is_file else ""))
    try:
        if name in _lent:
            names = {function: _lent[name]}
        else:
            names = runpy.run_path(module) if is_file else vars(importlib.import_module(module))
        if function not in names:
            raise InputError(f"{key}: {module} has no function {function}.")
        yield names[function], folder
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        theirs = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if not frame.filename.startswith(("<", _OURS, sys.prefix, sys.base_prefix))
        ]
        lines = traceback.format_list(theirs[-3:]) + traceback.format_exception_only(error)
        is_missing = isinstance(error, ImportError | OSError) and not theirs
        hint = f" It is looked for in {folder}." * is_missing
        raise InputError(f"{key} {name} failed:\n{''.join(lines).rstrip()}{hint}") from None
    finally:
        sys.path.remove(folder)


@contextmanager
def lent_check(function: Callable[..., Any]) -> Iterator[str]:
    """Register a function that is in memory, and yield its name for `dataset.check`."""
    _lent[name := f"check={getattr(function, '__name__', 'function')}"] = function
    try:
        yield name
    finally:
        _lent.pop(name, None)


def pickled_check(key: str, name: str) -> tuple[bytes, str]:
    """The function in a form that another process can load, and the folder of its module."""
    with looked_up(key, name) as (function, folder):
        try:
            inspect.signature(function).bind("row", "answer")
        except TypeError:
            raise InputError(
                f"{key} {name} must be a function of two arguments: (row, answer)."
            ) from None
        if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
            raise InputError(f"{key} {name} must return True or False; remove its async or yield.")
        return cloudpickle.dumps(function), folder
