"""Lists fundus sets with each set as one group, so that cross-validation leaves out one set at a time.

python tools/fundus_sets.py DATA/CHASE_DB1 DATA/HRF DATA/FIVES --out fundus-sets.csv
"""

import argparse
import pathlib

import pandas as pd

from rsnet.data.dataset import open_dataset
from rsnet.data.options import DataOptions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", type=pathlib.Path)
    parser.add_argument("--out", required=True)
    args = parser.parse_args()
    rows = [
        {"image": sample.image, "label": sample.label, "fov": sample.fov, "group": folder.name}
        for folder in args.sets
        for sample in open_dataset(folder.resolve(), DataOptions()).samples
    ]
    pd.DataFrame(rows).to_csv(args.out, index=False)


if __name__ == "__main__":
    main()
