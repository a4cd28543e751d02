"""Writes docs/api.md from the docstrings. A test fails when the page is out of date.

python tools/api_reference.py
"""

import importlib
import inspect
import pathlib
import pkgutil
import re
from typing import Any

PAGE = pathlib.Path(__file__).parents[1] / "docs" / "api.md"
MODULES = ("rsnet", "rsnet.ops", "cracks")
NETWORKS = ("unet:UNet", "attention:AttentionUNet", "sides:SideNet")
# Only these methods are promised to users. The others serve the package itself.
METHODS = {"rsnet.Model": ("predict", "probabilities"), "cracks.Grower": ("grow", "grow_batch", "save")}
_HEAD = "# API reference\n\n`python tools/api_reference.py` writes this page from the docstrings.\n"


def signature(function: Any) -> str:
    """The parameters with their defaults. The docstring gives the types and shapes, which are easier to read there."""

    def bare(parameter: inspect.Parameter) -> inspect.Parameter:
        is_plain = parameter.default is parameter.empty or isinstance(
            parameter.default, str | float | int | tuple | None
        )
        return parameter.replace(annotation=parameter.empty, default=parameter.default if is_plain else ...)

    parameters = inspect.signature(function).parameters.values()
    shown = [bare(parameter) for parameter in parameters if parameter.name not in ("self", "parent")]
    return str(inspect.Signature(shown)).replace("Ellipsis", "...")


def markdown(docstring: str) -> str:
    """Turns the indented sections of a Google-style docstring into lists and paragraphs."""

    def section(match: re.Match[str]) -> str:
        title, body = match[1], re.sub(r"\n {8}", " ", match[2])
        if title in ("Args", "Attributes"):
            return f"**{title}**\n" + re.sub(r"^ {4}([\w*, ]+):", r"- `\1`:", body, flags=re.MULTILINE)
        return f"**{title}** " + " ".join(body.split())

    return re.sub(r"^(Args|Attributes|Returns|Yields|Raises):((?:\n {4}.*)+)", section, docstring, flags=re.MULTILINE)


def describe(name: str, thing: Any, level: int = 3) -> list[str]:
    """The entry of a function, or of a class and its methods."""
    is_called = callable(thing) and not (inspect.isclass(thing) and issubclass(thing, Exception))
    lines = [f"{'#' * level} `{name}`\n"]
    lines += [f"```\n{name.rsplit('.', 1)[-1]}{signature(thing)}\n```\n"] if is_called else []
    lines.append(markdown(inspect.getdoc(thing) or "") + "\n")
    for method in METHODS.get(name, ()):
        lines += describe(f"{name}.{method}", getattr(thing, method), level + 1)
    return lines


def page() -> str:
    lines = [_HEAD]
    for module in map(importlib.import_module, MODULES):
        lines += [f"## `{module.__name__}`\n", f"{inspect.getdoc(module)}\n"]
        for name in sorted(module.__all__, key=str.lower):
            if callable(thing := getattr(module, name)):
                lines += describe(f"{module.__name__}.{name}", thing)
    lines.append("## `rsnet.models`\n")
    for name in NETWORKS:
        lines += describe(f"rsnet.models.{name.replace(':', '.')}", pkgutil.resolve_name(f"rsnet.models.{name}"))
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
