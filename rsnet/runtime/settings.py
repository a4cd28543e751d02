"""Loads, overrides, validates and locks configs."""

import ast
import contextlib
import math
import pathlib
import runpy
from collections.abc import Callable, Mapping
from importlib import resources
from typing import Any, TypeAlias

from ml_collections import ConfigDict

from rsnet.errors import RsnetError, unknown

ConfigSource: TypeAlias = str | pathlib.Path | ConfigDict
Rule = tuple[Callable[[Any], bool], str]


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
    "input.mode": _one_of("native", "resize", "blur", "fold", "auto"),
    "input.contrast": _one_of("spread", "brightness"),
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
    "train.validations": _within(1),
    "train.log_every": _within(1),
}
_KIND_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    tuple: "a list like (1, 2)",
}


def shipped_names() -> list[str]:
    return sorted(f"{path.parent.name}/{path.stem}" for path in _shipped_folder().glob("*/[!_]*.py"))


def _shipped_folder() -> pathlib.Path:
    return pathlib.Path(str(resources.files("rsnet.configs")))


def read(source: ConfigSource) -> dict[str, Any]:
    """The fields of a config, a config file or a shipped config, unchecked."""
    if isinstance(source, ConfigDict):
        return source.to_dict()
    name = str(source)
    path = _shipped_folder() / f"{name}.py" if name in ("base", "study", *shipped_names()) else pathlib.Path(name)
    if not path.is_file():
        raise unknown("config or file", name, shipped_names())
    try:
        return runpy.run_path(str(path))["get_config"]().to_dict()
    except Exception as error:
        reason = " ".join(str(error).split())
        raise RsnetError(
            f"{path}: get_config() must return a ConfigDict; got {type(error).__name__}: {reason}"
        ) from error


def load(source: ConfigSource, overrides: Mapping[str, Any] | None = None, defaults: str = "base") -> ConfigDict:
    """A checked and locked config: `defaults`, then the fields of `source`, then `overrides` by dotted name."""
    return build(read(defaults), read(source), overrides or {})


def build(defaults: Mapping[str, Any], *changes: Mapping[str, Any]) -> ConfigDict:
    """Applies nested or dotted `changes` in order. Each must name a field of `defaults` and suit its type."""
    config, fields = ConfigDict(defaults).lock(), flatten(defaults)
    for change in changes:
        for name, value in flatten(change).items():
            if name not in fields:
                if _grows_cracks(flatten(change)) and not _grows_cracks(fields):
                    raise RsnetError("this config grows cracks, so run it with `cracks segment` or `cracks study`")
                section = [field for field in fields if field.split(".")[0] == name.split(".")[0]]
                raise unknown("config key", name, section or fields)
            config.update_from_flattened_dict({name: _convert(name, value, type(fields[name]))})
    for name, value in flatten(config.to_dict()).items():
        is_valid, valid = _RULES.get(name) or (_within(0) if type(value) in (int, float) else (lambda _: True, ""))
        if not is_valid(value):
            raise RsnetError(f"{name} must be {valid}, not {value!r}")
    return config


def _grows_cracks(fields: Mapping[str, Any]) -> bool:
    return "grow.method" in fields or "run.grow.method" in fields


def flatten(fields: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in fields.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value}
    return flat


def _convert(name: str, given: Any, kind: type) -> Any:
    value = given
    if isinstance(value, str) and kind is not str:
        with contextlib.suppress(ValueError, SyntaxError):
            value = ast.literal_eval(value.capitalize() if kind is bool else value)
    if (kind, type(value)) in ((tuple, list), (float, int)):
        value = kind(value)
    if type(value) is not kind or (isinstance(value, float) and not math.isfinite(value)):
        raise RsnetError(f"{name} must be {_KIND_NAMES[kind]}, not {given!r}")
    return value


def differences(stored: Mapping[str, Any], config: ConfigDict) -> list[str]:
    """How `config` differs from stored, dotted fields in ways that would change a run's result."""
    before = {name: tuple(value) if isinstance(value, list) else value for name, value in stored.items()}
    after = flatten(config.to_dict())
    names = sorted((before.keys() | after.keys()) - {"train.log_every", "train.save_seconds", "train.profile"})
    return [
        f"{name} was {before.get(name)!r}, now {after.get(name)!r}"
        for name in names
        if before.get(name) != after.get(name)
    ]
