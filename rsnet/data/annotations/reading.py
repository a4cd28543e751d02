"""Tells which files are annotations, by their content, and parses them within limits."""

import contextlib
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from etils import epath

from rsnet.data import naming
from rsnet.data.annotations import coco, cvat, label_studio, labelme, shapes, yolo
from rsnet.data.annotations.shapes import Annotation
from rsnet.errors import RsnetError
from rsnet.runtime import files

EXTENSIONS = (".json", ".xml", ".txt")
MAX_BYTES = 512_000_000
_NAMES_FILES = re.compile(r"classes\.txt|.*\.(names|ya?ml)", re.IGNORECASE)
# A file that cannot be parsed is taken for a damaged annotation if it holds one of these.
_SIGNS = re.compile(rb'"(shapes|annotations|categories|images)"\s*:|<annotations')


def read_all(
    paths: Sequence[epath.Path], photo_stems: Collection[str], nearby: Sequence[epath.Path] = ()
) -> tuple[list[Annotation], list[str]]:
    """Reads the annotations among some files, and passes over other JSON, XML and text.

    Args:
        paths: The files.
        photo_stems: The folded stems of the set's photos. Only a text file with such a name can be a YOLO label.
        nearby: Further files that may hold YOLO's class names.

    Returns:
        An annotation for each photo that a file describes, and the problems with files that are damaged.
    """
    texts = [path for path in paths if path.suffix.lower() == ".txt" and naming.fold(path.stem) in photo_stems]
    problems: list[str] = []
    names: dict[epath.Path, Any] = {}
    for path in [path for path in (*nearby, *paths) if _NAMES_FILES.fullmatch(path.name)] if texts else ():
        try:
            with _explained(path, "a list of classes"):
                names[path.parent] = yolo.read_names(path, _text(_content(path))) or names.get(path.parent, {})
        except RsnetError as error:
            problems.append(str(error))

    def read_one(path: epath.Path) -> list[Annotation]:
        own_names: Any = next(filter(None, map(names.get, path.parents)), {}) if names else {}
        return read(path, own_names, naming.fold(path.stem) in photo_stems)

    found = []
    for outcome in files.map_ahead(read_one, texts + [p for p in paths if p.suffix.lower() in (".json", ".xml")]):
        if isinstance(outcome, RsnetError):
            problems.append(str(outcome))
        else:
            found += outcome
    return found, problems


def read(path: epath.Path, names: Mapping[int, str] | None = None, is_expected: bool = True) -> list[Annotation]:
    """Reads one file. The result is empty if it is sound but not an annotation.

    Args:
        path: A `.json`, `.xml` or `.txt` file.
        names: YOLO's class names, by number.
        is_expected: Whether its name suggests an annotation. If not, it may be any damaged file, which is no error.
    """
    content = _content(path)
    try:
        if path.suffix.lower() == ".txt":
            return _parse_text(path, content, names or {})
        return _parse_xml(path, content) if path.suffix.lower() == ".xml" else _parse_json(path, content)
    except RsnetError:
        if is_expected or _SIGNS.search(content):
            raise
        return []


def _content(path: epath.Path) -> bytes:
    with contextlib.suppress(OSError):  # Reading it gives the better message.
        if path.stat().length > MAX_BYTES:
            raise RsnetError(f"{path}: larger than the limit of {MAX_BYTES // 10**6} MB; export it in parts")
    return files.read_bytes(path)


def _text(content: bytes) -> str:
    return content.decode("utf-8-sig")


@contextlib.contextmanager
def _explained(path: epath.Path, what: str) -> Iterator[None]:
    try:
        yield
    except RecursionError as error:
        raise RsnetError(f"{path}: is nested too deeply") from error
    except UnicodeError as error:
        raise RsnetError(f"{path}: is not UTF-8 text; save it as UTF-8") from error
    except (SyntaxError, *shapes.MALFORMED) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)[:200]
        raise RsnetError(f"{path}: cannot be read as {what}: {cause}") from error


def _parse_json(path: epath.Path, content: bytes) -> list[Annotation]:
    with _explained(path, "JSON"):
        record = json.loads(content)
    first = record[0] if isinstance(record, list) and record else record
    keys = set(first) if isinstance(first, dict) else set()
    if {"data", "annotations"} <= keys:
        with _explained(path, "Label Studio's JSON"):
            return label_studio.parse(path, record if isinstance(record, list) else [record])
    if "shapes" in keys:
        with _explained(path, "LabelMe's JSON"):
            return labelme.parse(path, record)
    if {"images", "annotations"} <= keys:
        with _explained(path, "COCO's JSON"):
            return coco.parse(path, record)
    return []


def _parse_xml(path: epath.Path, content: bytes) -> list[Annotation]:
    from defusedxml import DefusedXmlException, ElementTree

    with _explained(path, "CVAT's XML"):
        try:
            root = ElementTree.fromstring(content)
        except DefusedXmlException as error:
            raise ValueError("XML entities are not allowed") from error
        return cvat.parse(path, root) if root.tag == "annotations" else []


def _parse_text(path: epath.Path, content: bytes, names: Mapping[int, str]) -> list[Annotation]:
    # Outside YOLO's `labels` folder, text that does not start with numbers is someone's note on the photo.
    if "labels" not in path.parts and not re.match(rb"[\s\xef\xbb\xbf]*(\d+\s+[-\d.]+\s|$)", content):
        return []
    with _explained(path, "YOLO's text"):
        return yolo.parse(path, _text(content), names)
