"""Train the recipe `omniglot` with every method, print the table, and leave runs for `segue report`. It resumes."""

import argparse
from pathlib import Path

import segue

METHODS = {
    "local": ["federation.method=local"],
    "fedavg": [],
    "fedavgm": ["federation.method={type: fedavgm, momentum: 0.5}"],
    "fedadam": ["federation.method=fedadam"],
    "fedbn": ["federation.method=fedbn"],
    "fedprox": ["federation.method=fedprox"],
    "fedcurv": ["federation.method=fedcurv"],
    "fedweit": ["federation.method=fedweit"],
    "fedstil": ["federation.method=fedstil"],
    "fedstil-learnt-mix": ["federation.method={type: fedstil, learn_mix: true}"],
    **{f"fedavg-{name}": [f"lifelong={name}"] for name in ("ewc", "mas", "replay", "icarl")},
}


def row(name: str, result: segue.Result) -> str:
    scores = [
        f"{result.metrics[f'val/{key}']:.3f}" for key in ("rank1", "mAP", "forgetting/mAP", "forward_transfer/mAP")
    ]
    traffic = [f"{result['totals'][key] / 1e6:.0f}" for key in ("bytes_up", "bytes_down")]
    return f"| {' | '.join([name, *scores, *traffic])} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--only", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--out", type=Path, default=Path("runs/omniglot-methods"))
    options = parser.parse_args()
    print("| Method | Rank-1 | mAP | Forgetting | Forward transfer | MB up | MB down |\n|" + "---|" * 7)
    for name in options.only:
        changes = [*METHODS[name], *options.overrides]
        print(
            row(name, segue.train("omniglot", changes, out=options.out / name)),
            flush=True,
        )
