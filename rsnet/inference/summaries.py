"""The files that cover all photos in a folder of predictions. A run replaces its own photos' entries, and no others."""

import csv
import io
import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from etils import epath

from rsnet.runtime import files, outputs
from rsnet.runtime.tables import to_csv

if TYPE_CHECKING:
    from rsnet.data.annotations import coco

TABLE, COCO = "predictions.csv", "annotations.json"
ORIGINS = {TABLE: outputs.Origin("table", ("predict",)), COCO: outputs.Origin("prediction", ("predict",))}


def update_table(out: epath.Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """Merges rows into predictions.csv, by their `name`."""
    path = out / TABLE
    # The new rows pass through the writer too, so that their names are spelt as they are in the file.
    contents = [*([files.read_bytes(path)] if outputs.role_of(path) else []), to_csv(rows)]
    tables = (csv.DictReader(io.StringIO(content.decode("utf-8-sig"), newline="")) for content in contents)
    merged = {row["name"]: row for table in tables for row in table}
    outputs.write(path, to_csv(list(merged.values())), ORIGINS[TABLE])


def update_coco(out: epath.Path, records: Mapping[str, "coco.Record | None"]) -> None:
    """Merges records into annotations.json, by their photos' stems. None drops an entry, which would be out of date."""
    path = out / COCO
    is_there = outputs.role_of(path) and outputs.may_write(path, ORIGINS[COCO])
    if not is_there and not any(records.values()):
        return
    from rsnet.data.annotations import coco

    merged: dict[str, coco.Record | None] = {}
    if is_there:
        content = json.loads(files.read_bytes(path))
        names = {category["id"]: category["name"] for category in content["categories"]}
        by_id = {
            image.pop("id"): coco.Record(image, {name: [] for name in names.values()}) for image in content["images"]
        }
        for item in content["annotations"]:
            del item["id"]
            by_id[item.pop("image_id")].annotations[names[item.pop("category_id")]].append(item)
        merged = {record.image["name"]: record for record in by_id.values()}
    merged |= {
        stem: record and record._replace(image=record.image | {"name": stem}) for stem, record in records.items()
    }
    if kept := [record for record in merged.values() if record]:
        outputs.write(path, coco.encode(kept), ORIGINS[COCO])
    else:
        outputs.remove(path, ORIGINS[COCO])
