import json
import sys

import numpy as np
import pytest
from ml_collections import ConfigDict
from rsnet.configs import base, study

from rsnet.errors import RsnetError
from rsnet.runtime import plugins, settings


def with_plugins():
    config = base.get_config()
    config.model.args.width = 8
    config.loss.extra.edge = {"name": "lab:edge", "weight": 0.5, "args": {"radius": 2, "mode": "1"}}
    config.data.update(classes={"vein": "#0000ff,#00ff00", "artery": [1, 3]}, ignore=255)
    return config


def test_config_files_change_the_base(tmp_path):
    (tmp_path / "own.py").write_text(
        "from ml_collections import ConfigDict\ndef get_config(): return ConfigDict({'train': {'steps': 7}})"
    )
    config = settings.load(tmp_path / "own.py", {"augment.flips": "false", "model.widths": "4,8"})
    assert (config.train.steps, config.train.batch, config.augment.flips, config.model.widths) == (7, 8, False, (4, 8))


@pytest.mark.parametrize(
    ("text", "value"),
    [("3", 3), ("1e-3", 0.001), ("true", True), ("None", None), ("4,8", (4, 8)), ("relu", "relu"), ("'3'", "3")],
)
def test_text_in_an_open_section_is_typed(text, value):
    found = settings.load("base", {"model.args.x": text}).model.args.x
    assert found == value and type(found) is type(value)


def test_open_sections_merge_and_can_be_emptied():
    config = settings.load(with_plugins(), {"loss.extra.edge.weight": "1", "data.classes.cap": "02,4"})
    assert config.loss.extra.to_dict() == {
        "edge": {"name": "lab:edge", "weight": 1, "args": {"radius": 2, "mode": "1"}}
    }
    assert config.data.classes.items() == [("artery", "1,3"), ("cap", "02,4"), ("vein", "#0000ff,#00ff00")]
    assert config.data.ignore == "255"
    arm = settings.build(config.to_dict(), {"model": {"args": {}}, "loss": {"extra": {"edge": None}}, "train": {}})
    assert not arm.model.args and not arm.loss.extra and arm.train == config.train
    assert settings.load("base", {"data.classes": "{'b': 2, 'a': 1}"}).data.classes.items() == [("a", "1"), ("b", "2")]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"loss.extra.edge.wieght": 1}, "Did you mean 'loss.extra.edge.weight'"),
        ({"loss.extra.edge.weight": "heavy"}, "must be a number"),
        ({"loss.extra.other": "lab:other"}, "must be a dict"),
        ({"augment.extra.a.weight": 1}, "Valid: augment.extra.a.name, augment.extra.a.args"),
        ({"model.args.act": np.tanh}, "is stored with the run"),
        ({"model.args": 3}, "must be a dict"),
        ({"data.classes.a/b": 1}, "file names"),
        ({"trian.steps": 1}, "Did you mean 'train'"),
        ({"train": 1}, "train"),
    ],
)
def test_bad_values_are_named(override, message):
    with pytest.raises(RsnetError, match=message):
        settings.load(with_plugins(), override)


def test_tied_fields_follow_overrides_and_arms():
    config = base.get_config()
    config.train.log_every = config.train.get_ref("steps") // 10
    config.data.split_seed = config.get_ref("seed")
    loaded = settings.load(config, {"train.steps": "200", "seed": 3})
    assert (loaded.train.log_every, loaded.data.split_seed, config.train.steps) == (20, 3, 4000)
    assert settings.load(config, {"train.log_every": 7, "train.steps": 200}).train.log_every == 7
    whole = study.get_config()
    whole.run = config
    run = settings.read(whole, {"run.train.steps": "200"}, {"run": {"train": {"steps": 50}}})["run"]
    assert run["train"]["log_every"] == 5


def test_only_real_changes_differ_from_a_stored_config():
    config = settings.load(with_plugins(), {"model.args.sizes": [[1, 2], 3]})
    stored = json.loads(json.dumps(config.to_dict()))
    assert settings.differences(stored, config) == []
    del stored["input"]["contrast"], stored["loss"]["extra"]["edge"]["weight"]
    stored["model"]["args"]["depth"] = 2
    assert settings.differences(stored, config) == [
        "loss.extra.edge.weight was None, now 0.5",
        "model.args.depth was 2, now None",
    ]


def test_plugins_are_found_beside_the_config_and_shadow_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "own.py").write_text("from rsnet.configs.base import get_config")
    (tmp_path / "beside_config.py").write_text("def scale(x, by=1):\n    return x / by")
    (tmp_path / "colorsys.py").write_text("raise SystemExit")
    assert isinstance(settings.parse(tmp_path / "own.py"), ConfigDict)
    assert plugins.Plugin.load("f", {"name": "beside_config:scale", "args": {"by": 2}}, "x")(3) == 1.5
    assert plugins.find("colorsys:ONE_THIRD", "f") == 1 / 3
    with pytest.raises(RsnetError, match=r"cannot call beside_config:scale\(x, bye=2\)"):
        plugins.Plugin.load("f", {"name": "beside_config:scale", "args": {"bye": 2}}, "x")
    with pytest.raises(RsnetError, match=r"f failed at .*beside_config\.py, line 2: ZeroDivisionError"):
        plugins.Plugin.load("f", {"name": "beside_config:scale", "args": {"by": 0}}, "x")(3)


def test_paths_and_arrays_can_be_overrides(tmp_path):
    config = settings.load("base", {"train.init_from": tmp_path, "model": {"widths": np.array([4, 8])}})
    assert (config.train.init_from, config.model.widths) == (str(tmp_path), (4, 8))
