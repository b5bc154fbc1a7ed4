"""Fills a folder with the simulated cluster's settings and database."""

import time
from argparse import ArgumentParser
from pathlib import Path

from joulebook.demo.cluster import DAYS, SAMPLED_DAYS, SimulatedCluster, fill_folder

parser = ArgumentParser(prog="python -m joulebook.demo", description=__doc__)
parser.add_argument("folder", type=Path, help="a new or empty folder")
parser.add_argument("--days", type=float, default=DAYS, help="of jobs, up to now")
parser.add_argument("--sampled-days", type=float, default=SAMPLED_DAYS, help="the last of those, with samples too")
parser.add_argument("--seed", type=int, default=1)
arguments = parser.parse_args()
folder: Path = arguments.folder
if not 0 < arguments.days <= 366 or not arguments.sampled_days > 0 or arguments.seed < 0:
    parser.error("--days must be above 0 and at most 366, --sampled-days above 0, and --seed 0 or more")
if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
    parser.error(f"{folder} is not an empty folder. Name a new one.")
folder.mkdir(parents=True, exist_ok=True)
config = fill_folder(folder, SimulatedCluster(time.time(), arguments.days, arguments.sampled_days, arguments.seed))
print(f"joulebook serve --config {config}")
