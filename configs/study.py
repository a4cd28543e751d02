"""Every field of a study's config: named arms, crossed with folds and seeds."""

from ml_collections import ConfigDict
from rsnet.configs import base


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.run = base.get_config()  # What all arms share.
    # Each arm's changes to `run`, as in {"half": {"input": {"mode": "resize", "scale": 0.5}}}.
    config.arms = {}
    config.per_set = {}  # For a public set by name, arms that replace or add to those above.
    config.sets = ()  # In a folder of sets, the ones to use. Empty is all.
    config.baseline = ""  # The arm that others are compared with; "b@x" is compared with "<baseline>@x".
    config.folds = 5  # 0 uses each set's own split.
    config.seeds = (0,)
    config.scored = "test"  # Or val, for a study that chooses a setting.
    return config
