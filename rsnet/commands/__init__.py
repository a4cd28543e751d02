"""The sub-commands of `rsnet`, and what it shares with `cracks`: parsing and printing only."""

from rsnet.commands.program import tune_process

__all__ = ["tune_process"]
