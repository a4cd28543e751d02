"""Finds the function or class that a config names, whether it is built in or the user's own."""

import contextlib
import dataclasses
import importlib.machinery
import importlib.util
import inspect
import pathlib
import pkgutil
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from rsnet.errors import RsnetError, unknown


def look_in(folder: pathlib.Path) -> None:
    """Makes a folder's modules importable. It joins the path at the end, so it can shadow no installed module."""
    if (entry := str(folder.absolute())) not in sys.path:
        sys.path.append(entry)


def find(name: str, what: str, built_in: Mapping[str, str] | None = None) -> Any:
    """Imports `module:attribute`.

    A module that is not installed is looked for beside the config file, and then in the working directory.

    Args:
        name: `module:attribute`, or a key of `built_in`.
        what: The config field that gave the name, for messages.
        built_in: Short names, each with the `module:attribute` that it stands for.
    """
    target = (built_in or {}).get(name, name)
    if ":" not in target:
        raise unknown(what, name, [*(built_in or ()), "module:attribute"])
    try:
        _make_importable(target.split(":")[0].split(".")[0])
        return pkgutil.resolve_name(target)
    except ModuleNotFoundError as error:
        advice = "install it, put it beside the config file or in the working directory, or set PYTHONPATH"
        raise RsnetError(f"{what}: cannot load {target} ({error}); {advice}") from error
    except Exception as error:  # Importing runs the user's code, which can raise anything.
        raise RsnetError(f"{what}: cannot load {target} ({type(error).__name__}: {error})") from error


def _make_importable(package: str) -> None:
    """The working directory joins the path only if a package that is found nowhere else lies there."""
    if package in sys.modules or importlib.util.find_spec(package):
        return
    if importlib.machinery.PathFinder.find_spec(package, [str(pathlib.Path.cwd())]):
        look_in(pathlib.Path.cwd())


@dataclasses.dataclass(frozen=True)
class Plugin:
    """A function with the keyword arguments that a config gives it. It is hashable, so `jit` can take it as static."""

    field: str  # Where the config names it, such as "loss.extra.boundary".
    function: Callable[..., Any]
    args: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    requests: tuple[str, ...] = ()  # The optional inputs that it has parameters for.

    @classmethod
    def load(
        cls,
        field: str,
        entry: Mapping[str, Any],
        parameters: str,
        built_in: Mapping[str, str] | None = None,
        on_request: Sequence[str] = (),
    ) -> "Plugin":
        """Finds a function, and checks that it can be called as its contract says.

        Args:
            field: The config field that holds `entry`.
            entry: The function's `name`, and optionally its `args`.
            parameters: What the function is given before its `args`, such as "logits, labels, valid".
            built_in: As for `find`.
            on_request: Further inputs, which the function is given only if it has parameters of these names.
        """
        from ml_collections import ConfigDict  # It brings in YAML, which `predict` need not wait for.

        if "name" not in entry:
            raise RsnetError(f'{field} has no name; set {field}.name to "module:function"')
        function = find(entry["name"], f"{field}.name", built_in)
        args = ConfigDict(entry.get("args", {})).to_dict()
        requests = tuple(name for name in on_request if takes(function, name) and name not in args)
        try:
            inspect.signature(function).bind(*parameters.split(", "), **args, **dict.fromkeys(requests))
        except TypeError as error:
            call = ", ".join([parameters, *(f"{key}={value!r}" for key, value in args.items())])
            raise RsnetError(f"{field}: cannot call {entry['name']}({call}): {error}") from error
        return cls(field, function, args, requests)

    def __call__(self, *inputs: Any, **on_request: Any) -> Any:
        with blaming(self.field):
            return self.function(*inputs, **self.args, **{name: on_request[name] for name in self.requests})


def takes(function: Any, parameter: str) -> bool:
    """Whether `function` can be called and has a parameter of this name."""
    return callable(function) and parameter in inspect.signature(function).parameters


def load_section(
    field: str, section: Mapping[str, Any], parameters: str, built_in: Mapping[str, str] | None = None
) -> dict[str, Plugin]:
    """The plug-ins of a section such as `eval.extra`, by their sorted keys. The arguments are as for `Plugin.load`."""
    return {key: Plugin.load(f"{field}.{key}", section[key], parameters, built_in) for key in sorted(section)}


@contextlib.contextmanager
def blaming(field: str) -> Iterator[None]:
    """Reports an exception in the block as a `failure` of the code that `field` names."""
    try:
        yield
    except RsnetError:
        raise
    except Exception as error:
        raise failure(field, error) from error


def failure(field: str, error: Exception) -> RsnetError:
    """An error for an exception in a user's code, with the last line of that code that ran."""
    libraries = (sysconfig.get_path("stdlib"), str(pathlib.Path(__file__).parents[1]))
    frames = traceback.extract_tb(error.__traceback__)
    own = [
        frame for frame in frames if "site-packages" not in frame.filename and not frame.filename.startswith(libraries)
    ]
    place = f" at {own[-1].filename}, line {own[-1].lineno}" if own else ""
    reason = str(error).strip().partition("\n")[0]
    return RsnetError(f"{field} failed{place}: {type(error).__name__}: {reason}")
