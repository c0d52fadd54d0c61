import argparse
import logging

from benchmarks import bags, data, frames, grid, rlds, storage
from benchmarks.jobs import JOBS


def main():
    listed = (*JOBS, *storage.JOBS, *frames.JOBS, *rlds.JOBS, *bags.JOBS, grid.grid)
    jobs = {job.__name__: job for job in listed}
    parser = argparse.ArgumentParser(description="Measure the figures of docs/performance.md.")
    parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(jobs)}; default: all")
    parser.add_argument("--rounds", type=int, default=9, help="timed runs of each command")
    parser.add_argument("--peers", default=".venv-peers/bin/python", help="a Python with robomimic")
    parser.add_argument("--shapes", nargs="+", choices=grid.SHAPES, help="only these, of the grid")
    options = parser.parse_args()
    unknown = set(options.jobs) - set(jobs)
    if unknown:
        parser.error(f"no such job: {', '.join(unknown)}")
    logging.disable(logging.WARNING)
    data.FOLDER.mkdir(parents=True, exist_ok=True)

    print("| job | offlinekit | against | its cost | result | target |\n" + "|---" * 6 + "|")
    for name in options.jobs or jobs:
        for *cells, met in jobs[name](options):
            print(f"| {' | '.join(map(str, cells))}{'' if met else ' (missed)'} |", flush=True)


if __name__ == "__main__":
    main()
