"""`studies/resolution` under the protocol that comes nearest to the findings of arXiv 2604.02977, and with `auto`.

    rsnet sweep --config studies/paper --data DATA --workdir runs/paper

A shrunken label's pixel is set if any part of it is. The paper does not say that it does this; `studies/protocols`
compares it with the other candidates. docs/resolution.md has the results.
"""

from ml_collections import ConfigDict
from rsnet.configs.studies import resolution


def get_config() -> ConfigDict:
    config = resolution.get_config()
    config.run.input.labels = "any"
    config.arms.auto = {"input": {"mode": "auto"}}
    return config
