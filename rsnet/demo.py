"""The demo: how Dice hides the loss of thin vessels, on drawn data and with no download."""

import skimage.data
from PIL import Image

from rsnet.data import images, synthetic
from rsnet.data.dataset import Dataset
from rsnet.evaluation import evaluate, metrics, pictures
from rsnet.inference.bundle import load_model
from rsnet.inference.predict import overlay
from rsnet.ops import BIN_NAMES
from rsnet.runtime import files, outputs
from rsnet.training.segmentation import train

_ARMS: dict[str, dict] = {"native": {"input.mode": "native"}, "half size": {"input.mode": "resize", "input.scale": 0.5}}
_ORIGIN = outputs.Origin("picture", ("rsnet demo",))
_SMALL = {"model.widths": (8, 16, 32), "train.crop": 64, "train.validations": 1}


def demo(out: files.PathLike, steps: int = 400) -> list[metrics.Scores]:
    """Trains one small UNet per arm, and returns their test scores. Pictures and runs go into `out`."""
    folder = files.to_path(out)
    outputs.check((folder / name, _ORIGIN) for name in ("comparison.png", "retina.jpg"))
    synthetic.write_set(folder / "synthetic", 10)
    dataset, rows = Dataset(folder / "synthetic"), []
    panels: dict[str, Image.Image] = {}
    for name, changes in _ARMS.items():
        model = train(
            "vessels/fast", dataset, folder / name.replace(" ", "-"), _SMALL | changes | {"train.steps": steps}
        )
        scores = evaluate.evaluate(model, dataset)["pooled"]
        rows.append(
            {"input": name, "dice": scores["dice"]} | {name: scores[f"{name}_sensitivity"] for name in BIN_NAMES}
        )
        photo, (label,), region, _ = dataset[evaluate.select(model, dataset, "test")[0]]
        errors = pictures.error_classes(model.predict(photo, region), label, region, evaluate.DEFAULT_WIDTHS)
        panels |= {"synthetic test image": Image.fromarray(photo), name: pictures.paint(errors, pictures.ERROR_COLOURS)}
    outputs.write(folder / "comparison.png", images.encode(pictures.strip(panels)), _ORIGIN)

    retina = skimage.data.retina()
    mask = load_model("vessels").predict(retina)
    sides = {"photo": retina, "rsnet predict --model vessels": overlay(retina, mask)}
    small = {name: Image.fromarray(side).reduce(2) for name, side in sides.items()}
    outputs.write(folder / "retina.jpg", images.encode(pictures.strip(small), ".jpg"), _ORIGIN)
    return rows
