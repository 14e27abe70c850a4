"""bayespe beside PyMC's own pipeline, each in fresh processes with a cache of its own.

    uv run python benchmarks/speed.py [--posteriordb FOLDER] [--only WORD] [--scale 10]

A time runs from the built model to MAP, mean and median with their diagnostics. Imports are not counted.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
import warnings

import numpy as np

#: Title, workload, our call, and the target ratio. The first two also run with an empty and a warm cache.
REPEATED = [
    ("3 parameters", "small", "fit", 25),
    ("2 parameters", "two", "fit", 25),
    ("conjugate, exact", "conjugate", "exact", 20),
    ("1,000,000 observations", "million", "fit", 10),
    ("regression 100,000 x 12", "regression", "fit", 30),
    ("5000 rates, exact", "rates", "exact", 20),
]

FIRST_FITS = [("empty cache", 1, 3), ("new process, new data", 2, 12)]


def ours(call):
    import bayespe as bpe

    solve = getattr(bpe, call)
    if call == "fit":
        import nutpie  # noqa: F401

    def estimates(model, seed):
        post = solve(model, seed=seed, progress=False) if call == "fit" else solve(model)
        post.map()
        mean, median = post.estimate(bpe.losses.Squared()), post.estimate(bpe.losses.Absolute())
        return mean.value, median.value, mean.error, median.error

    return estimates


def peer(adaptation):
    import arviz as az
    import nutpie  # noqa: F401
    import pymc as pm

    def estimates(model, seed):
        options = {} if adaptation == "diag" else {"nuts": {"adaptation": adaptation}}
        tree = pm.sample(
            model=model, chains=4, cores=2, random_seed=seed, progressbar=False, nuts_sampler="nutpie", **options
        )
        pm.find_MAP(model=model, progressbar=False)
        az.summary(tree)
        return az.mean(tree, round_to="none"), az.median(tree, round_to="none")

    return estimates


def work(side, option, workload, seeds, scale):
    """Runs in a process of its own, and prints each run's time and estimates."""
    warnings.simplefilter("ignore")
    estimates, reference = {"ours": ours, "peer": peer}[side](option), {}
    if ":" in workload:
        folder, name = workload.split(":")
        sys.path.insert(0, folder)
        import posteriors

        build, reference = lambda seed, scale: posteriors.POSTERIORS[name](), posteriors.REFERENCE[name]
    else:
        import workloads

        build = getattr(workloads, workload)
    times, found = [], []
    for seed in seeds:
        model, start = build(seed, scale), time.perf_counter()
        results = estimates(model, seed)
        times.append(time.perf_counter() - start)
        found.append(
            [
                [x for name, known in reference.items() for x in np.ravel(result[name].values / known["sd"])]
                for result in results
            ]
        )
    truth = [
        [x for known in reference.values() for x in np.ravel(np.divide(known[key], known["sd"]))]
        for key in ("mean", "median")
    ]
    print(
        json.dumps(
            {
                "times": times,
                "found": found,
                "truth": truth,
                "mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
            }
        )
    )


def spawn(cache, *arguments):
    environment = os.environ | {"PYTENSOR_FLAGS": f"base_compiledir={cache}/{arguments[0]}", "BAYESPE_CACHE": ""}
    done = subprocess.run(
        [sys.executable, __file__, "--work", json.dumps(arguments)], env=environment, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def row(title, theirs, own, target, note=""):
    print(f"| {title} | {theirs:.2f} s | {own:.3f} s | {theirs / own:.1f}x | {target}x | {note} |", flush=True)


def repeated(only, scale):
    print("| Work | Peer | bayespe | Ratio | Target | Peak memory |\n| --- | --- | --- | --- | --- | --- |")
    for number, (title, workload, call, target) in enumerate(REPEATED):
        if only in title:
            with tempfile.TemporaryDirectory() as cache:
                sides = [("peer", "diag", workload), ("ours", call, workload)]
                if scale > 1:
                    small, large = (spawn(cache, *sides[1], [1, 2, 3], size) for size in (1, scale))
                    print(
                        f"| {title}, {scale} times the size | | {min(small['times']):.3f} s to "
                        f"{min(large['times']):.3f} s | | | {small['mb']:.0f} MB to {large['mb']:.0f} MB |"
                    )
                    continue
                for case, seed, first_target in FIRST_FITS if number < 2 else ():
                    row(
                        f"{title}, {case}",
                        *(spawn(cache, *side, [seed], 1)["times"][0] for side in sides),
                        first_target,
                    )
                theirs, own = (spawn(cache, *side, list(range(3, 9 if number < 4 else 6)), 1) for side in sides)
                row(
                    f"{title}, repeated",
                    np.median(theirs["times"][1:]),
                    np.median(own["times"][1:]),
                    target,
                    f"{own['mb']:.0f} MB",
                )


def geometric(x, axis=None):
    return np.exp(np.mean(np.log(x), axis=axis))


def posteriordb(folder, seeds):
    """The error is the spread over seeds in posterior sds, as a geometric mean over the parameters."""
    with open(f"{folder}/reference.json") as file:
        names = list(json.load(file))
    print(
        "\n| Posterior | Peer | bayespe | Ratio | Mean's error: smaller by | Median's | Stated / real error | "
        "Farthest from the reference |"
    )
    print("| --- " * 8 + "|")
    ratios = []
    with tempfile.TemporaryDirectory() as cache:
        for name in names:
            own, *peers = (
                spawn(cache, side, option, f"{folder}:{name}", list(range(seeds)), 1)
                for side, option in (("ours", "fit"), ("peer", "diag"), ("peer", "low_rank"))
            )
            found, own_time = np.array(own["found"]), np.median(own["times"][1:])
            spread = geometric(found[:, :2].std(axis=0, ddof=1), axis=1)
            their_time = min(np.median(run["times"][1:]) for run in peers)
            their_spread = np.min([geometric(np.std(run["found"], axis=0, ddof=1), axis=1) for run in peers], axis=0)
            ratios.append([their_time / own_time, *(their_spread / spread)])
            honesty, off = (
                geometric(found[:, 2:].mean(axis=0), axis=1) / spread,
                np.abs(found[:, :2] - own["truth"]).max(),
            )
            print(
                f"| {name.split('-')[1]} | {their_time:.2f} s | {own_time:.3f} s | {ratios[-1][0]:.1f}x | "
                f"{ratios[-1][1]:.0f}x | {ratios[-1][2]:.1f}x | {honesty[0]:.2f}, {honesty[1]:.2f} | {off:.3f} sd |",
                flush=True,
            )
    print(
        "| Geometric mean (targets 5, 20, 10) | | | {:.1f}x | {:.0f}x | {:.1f}x | | |".format(
            *geometric(ratios, axis=0)
        )
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--posteriordb", help="a folder with posteriors.py, its data and reference.json")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--only", default="", help="a part of a title")
    parser.add_argument("--scale", type=int, default=1, help="time bayespe alone, at this multiple of the sizes too")
    parser.add_argument("--work", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work:
        work(*json.loads(options.work))
    else:
        repeated(options.only, options.scale)
        if options.posteriordb:
            posteriordb(options.posteriordb, options.seeds)
