"""Loads, overrides, validates and locks configs."""

import ast
import contextlib
import copy
import json
import math
import os
import pathlib
import re
import runpy
from collections.abc import Callable, Iterator, Mapping
from importlib import resources
from typing import Any, TypeAlias

import numpy as np
from ml_collections import ConfigDict, FieldReference

from rsnet.errors import RsnetError, unknown
from rsnet.runtime import files, plugins

ConfigSource: TypeAlias = str | pathlib.Path | ConfigDict
Rule = tuple[Callable[[Any], bool], str]

# The keys of these sections are the user's own. A section can lie deeper, as in a study's `run.loss.extra`.
_OPEN_SECTION = re.compile(
    r"(\w+\.)*?(?P<kind>data\.classes|model\.args|train\.optimizer_args|(loss|augment|eval)\.extra)(?=\.|$)"
)
# These do not affect a run's result.
_FREE_TO_CHANGE = {"data.resident_mb", "train.log_every", "train.save_seconds", "train.profile"}


def _one_of(*choices: object) -> Rule:
    return choices.__contains__, "one of " + ", ".join(map(str, choices))


def _within(low: float, high: float = math.inf) -> Rule:
    return lambda value: low <= value <= high, f"at least {low}" if high == math.inf else f"from {low} to {high}"


def _are_counts(values: tuple[Any, ...]) -> bool:
    return all(type(value) is int and value > 0 for value in values)


# A number without a rule must be at least 0.
_RULES: dict[str, Rule] = {
    "seed": _within(0, 2**31 - 1),
    "scored": _one_of("test", "val"),
    "data.fundus": _one_of("auto", "yes", "no"),
    "data.folds": (lambda folds: folds == 0 or folds >= 2, "0, or at least 2"),
    "data.val_fraction": _within(0, 0.9),
    "data.resident_mb": _within(1, 8000),
    "data.cache_gb": _within(0.001),
    "input.mode": _one_of("native", "resize", "blur", "fold", "auto"),
    "input.contrast": _one_of("auto", "local", "spread", "brightness", "fixed"),
    "input.labels": _one_of("area", "nearest", "any"),
    "input.grow_back": _one_of("probability", "mask"),
    "input.scale": _within(0.01, 4),
    "input.size": (lambda size: len(size) in (0, 2) and _are_counts(size), "(height, width) or ()"),
    "input.fold": _one_of(2, 4, 8),
    "model.widths": (lambda widths: len(widths) >= 2 and _are_counts(widths), "two or more channel counts"),
    "augment.zoom": _within(1, 4),
    "augment.gain": _within(0, 0.9),
    "augment.shadows": _within(0, 1),
    "augment.label_bias": _within(0, 1),
    "augment.thin_bias": _within(0, 1),
    "train.steps": _within(1),
    "train.batch": _within(1),
    "train.learning_rate": (lambda rate: rate > 0, "above 0"),
    "train.warmup": _within(0, 0.9),
    "train.precision": _one_of("auto", "float32", "bfloat16"),
    "train.init_input": _one_of("parent", "config"),
    "train.teacher_share": _within(0, 1),
    "train.validations": _within(1),
    "train.log_every": _within(1),
}
_KIND_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    tuple: "a list like (1, 2)",
    dict: "a dict",
}


def shipped_names() -> list[str]:
    """The names of the shipped configs, such as `vessels/fast`."""
    return sorted(f"{path.parent.name}/{path.stem}" for path in _shipped_folder().glob("*/[!_]*.py"))


def _shipped_folder() -> pathlib.Path:
    return pathlib.Path(str(resources.files("rsnet.configs")))


def load(source: ConfigSource, overrides: Mapping[str, Any] | None = None, defaults: str = "base") -> ConfigDict:
    """Makes a checked and locked config.

    Args:
        source: A shipped config's name, a file that defines `get_config()`, or a `ConfigDict`.
        overrides: Changes to it, nested or by dotted name. A value can be text, as on the command line.
        defaults: The shipped config that has every field.
    """
    return build(read(defaults), read(source, overrides or {}))


def parse(source: ConfigSource) -> ConfigDict:
    """The `ConfigDict` that a shipped name or a file stands for, as its author wrote it."""
    if isinstance(source, ConfigDict):
        return source
    name = str(source)
    is_shipped = name in ("base", "study", *shipped_names())
    path = _shipped_folder() / f"{name}.py" if is_shipped else pathlib.Path(files.to_path(name))
    if not path.is_file():
        raise unknown("config or file", name, shipped_names())
    if not is_shipped:
        plugins.look_in(path.parent)
    try:
        config = runpy.run_path(str(path))["get_config"]()
    except Exception as error:
        reason = f"{type(error).__name__}: {' '.join(str(error).split())}"
        raise RsnetError(f"{path}: get_config() must return a ConfigDict; got {reason}") from error
    if not isinstance(config, ConfigDict):
        raise RsnetError(f"{path}: get_config() must return a ConfigDict, not a {type(config).__name__}")
    return config


def read(source: ConfigSource, *changes: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a config after `changes`, as nested dicts that are not checked yet.

    A field that the config ties to another with `get_ref` follows the changes, unless they set it too.
    """
    config = copy.deepcopy(parse(source))
    references = dict(_references(config))
    changed = [pair for change in changes for pair in _changed_fields(change)]
    for name, value in changed:
        if name in references:
            with contextlib.suppress(RsnetError):  # `build` reports a value of the wrong type.
                references[name].set(_convert(name, value, type(references[name].get())), type_safe=False)
    fields = flatten(config.to_dict())
    for name, value in changed:
        _assign(fields, name, value)
    return _nest(fields)


def build(defaults: Mapping[str, Any], *changes: Mapping[str, Any]) -> ConfigDict:
    """Applies nested or dotted `changes` in order, and checks and locks the result.

    Outside the open sections, each change must name a field of `defaults` and suit its type.
    """
    fields = flatten(defaults)
    for change in changes:
        for name, value in _changed_fields(change):
            section = _OPEN_SECTION.match(name)
            if section and section[0] in _open_sections(fields):
                _assign(fields, name, value)
            elif name in fields:
                fields[name] = _convert(name, value, type(fields[name]))
            elif value != {}:
                raise _unknown_key(name, fields)
    for name, value in fields.items():
        if section := _OPEN_SECTION.match(name):
            fields[name] = _open_value(name, value, section)
            continue
        is_valid, valid = _RULES.get(name) or (_within(0) if type(value) in (int, float) else (lambda _: True, ""))
        if not is_valid(value):
            raise RsnetError(f"{name} must be {valid}, not {value!r}")
    return ConfigDict(_nest(fields)).lock()


def differences(stored: Mapping[str, Any], config: ConfigDict) -> list[str]:
    """How `config` differs from a run's stored config, in ways that would change the run's result.

    A field that only one of them has is no difference. In an open section it is one.
    """
    before, after = ({name: _plain(value) for name, value in flatten(own).items()} for own in (stored, config))
    own_keys = {name for name, value in [*before.items(), *after.items()] if _OPEN_SECTION.match(name) and value != {}}
    shared = {name for name in before.keys() & after.keys() if not _OPEN_SECTION.match(name)}
    shared -= {"train.steps"} if after.get("train.epochs") else set()  # They then follow from the data.
    return [
        f"{name} was {before.get(name)!r}, now {after.get(name)!r}"
        for name in sorted((shared | own_keys) - _FREE_TO_CHANGE)
        if before.get(name) != after.get(name)
    ]


def flatten(fields: Mapping[str, Any] | ConfigDict, prefix: str = "") -> dict[str, Any]:
    """Nested fields by dotted name. An empty section becomes a field whose value is `{}`."""
    flat: dict[str, Any] = {}
    for name, value in fields.items():
        if isinstance(value, Mapping | ConfigDict):
            flat |= flatten(value, f"{prefix}{name}.") or {f"{prefix}{name}": {}}
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def _nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `flatten`."""
    nested: dict[str, Any] = {}
    # In this order, an empty section comes before any key that was added to it.
    for name in sorted(flat, key=lambda name: name.split(".")):
        *path, key = name.split(".")
        section = nested
        for part in path:
            section = section.setdefault(part, {})
            if not isinstance(section, dict):
                raise RsnetError(f"{name} cannot be set, since {part} is a value and not a section")
        section[key] = copy.copy(flat[name])
    return nested


def _open_sections(flat: Mapping[str, Any]) -> set[str]:
    return {section[0] for section in map(_OPEN_SECTION.match, flat) if section}


def _references(config: ConfigDict, prefix: str = "") -> Iterator[tuple[str, FieldReference]]:
    """The fields that others may be tied to, by dotted name."""
    for name, value in config.items(preserve_field_references=True):
        if isinstance(value, ConfigDict):
            yield from _references(value, f"{prefix}{name}.")
        elif isinstance(value, FieldReference):
            yield f"{prefix}{name}", value


def _changed_fields(change: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """A change's fields by dotted name.

    An open section has no defaults to give its values' types, so text under a dotted name is read as a literal.
    """
    for name, given in change.items():
        section = _OPEN_SECTION.match(name)
        value = _from_text(given) if section and isinstance(given, str) else given
        if section and section["kind"] == "data.classes" and not isinstance(value, Mapping | None):
            value = given  # Label values stay as they were typed.
        yield from ((field, _plain(own)) for field, own in flatten({name: value}).items())


def _assign(flat: dict[str, Any], name: str, value: Any) -> None:
    """Sets a field. In an open section, `{}` empties a dict, and None removes a class or a plug-in."""
    section = _OPEN_SECTION.match(name)
    if not section:
        if value != {} or not any(field.startswith(f"{name}.") for field in flat):
            flat[name] = value
        return
    for field in [field for field in flat if f"{field}.".startswith(f"{name}.")]:
        del flat[field]
    flat.setdefault(section[0], {})
    is_entry = not section["kind"].endswith("args") and name.rpartition(".")[0] == section[0]
    if value is not None or not is_entry:
        flat[name] = value


def _unknown_key(name: str, fields: Mapping[str, Any]) -> RsnetError:
    """Names the first part of `name` that does not exist, and what could stand in its place."""
    *sections, _ = path = name.split(".")
    known = [field.split(".") for field in fields]
    for depth in range(len(sections), -1, -1):
        if neighbours := [other for other in known if other[:depth] == path[:depth] and len(other) > depth]:
            break
    valid = dict.fromkeys(".".join(neighbour[: depth + 1]) for neighbour in neighbours)
    error = unknown("config key", ".".join(path[: depth + 1]), valid)
    if depth == len(sections):
        return error
    return RsnetError(f"{error}. If the config is for another command, its docstring names that command")


def _from_text(text: str) -> Any:
    try:
        return ast.literal_eval(text.capitalize() if text.lower() in ("true", "false") else text)
    except (ValueError, SyntaxError):
        return text


def _convert(name: str, given: Any, kind: type) -> Any:
    value = _plain(_from_text(given) if isinstance(given, str) and kind is not str else given)
    if kind is tuple and isinstance(value, str) and re.fullmatch(r"[A-Za-z][\w, -]*", value):
        value = tuple(word.strip() for word in value.split(","))  # A shell would take the quotes off a list of names.
    if type(value) is int and kind in (float, str):
        value = kind(value)
    if type(value) is not kind or (isinstance(value, float) and not math.isfinite(value)):
        raise RsnetError(f"{name} must be {_KIND_NAMES.get(kind, kind.__name__)}, not {given!r}")
    return value


def _plain(value: Any) -> Any:
    """Lists become tuples, paths become text, and NumPy's numbers become Python's."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
    return tuple(map(_plain, value)) if isinstance(value, list | tuple) else value


def _open_value(name: str, given: Any, section: re.Match[str]) -> Any:
    """A checked value of an open section."""
    value, kind, path = _plain(given), section["kind"], name[section.end() :].split(".")[1:]
    if not path or (kind.endswith("extra") and path[1:] in ([], ["args"])):
        return _convert(name, value, dict)
    if kind == "data.classes":
        if len(path) > 1 or not re.fullmatch(r"\w[\w -]*", path[0]):
            raise RsnetError(f"{name}: a class's name goes into file names, so use letters, digits, spaces, _ and -")
        return ",".join(map(str, value)) if isinstance(value, tuple) else _convert(name, value, str)
    if kind.endswith("extra") and path[1] != "args":
        kinds: dict[str, type] = {"name": str, "weight": float} if kind == "loss.extra" else {"name": str}
        if len(path) > 2 or path[1] not in kinds:
            raise unknown("config key", name, [f"{section[0]}.{path[0]}.{key}" for key in (*kinds, "args")])
        return _convert(name, value, kinds[path[1]])
    try:
        json.dumps(value)
    except TypeError as error:
        raise RsnetError(
            f"{name} is stored with the run, so it must be a number, text, true, false, None or a list, not {given!r}"
        ) from error
    return value
