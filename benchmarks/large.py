"""Large regressions and stochastic volatility beside pm.sample, and the first fits of a Wishart and a mixture.

    uv run python benchmarks/large.py [WORD] [--alone]

Each run has a fresh process and an empty cache. A time runs from the built model to a summary. Memory is the peak
beyond that of a process that has made one tiny fit.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
import warnings

import workloads

#: Workload, its scale, and whether the peer runs too.
RUNS = [
    *((name, scale, scale == 1) for name in ("logistic", "poisson", "student") for scale in (1, 10)),
    ("volatility", 1, True),
    ("volatility", 10, True),
    ("wishart", 1, True),
    ("mixture", 1, True),
]


def megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def ours(model):
    import bayespe as bpe

    post = bpe.fit(model, seed=1, progress=False)
    post.summary()
    return f"{post.validation.verdict}, {str(post.diagnostics).splitlines()[0]}"


def peer(model):
    import arviz as az
    import pymc as pm

    tree = pm.sample(model=model, chains=4, cores=2, random_seed=1, progressbar=False, quiet=True)
    table = az.summary(tree, round_to="none")
    return f"R-hat <= {table['r_hat'].max():.3f}, ESS >= {table['ess_bulk'].min():.0f}"


def work(side, name, scale):
    import arviz  # noqa: F401
    import nutpie  # noqa: F401

    warnings.simplefilter("ignore")
    if side == "ours" and name in ("logistic", "poisson", "student"):
        ours(workloads.small(1))
    before, model = megabytes(), getattr(workloads, name)(1, scale)
    start = time.perf_counter()
    state = {"ours": ours, "peer": peer}[side](model)
    print(json.dumps([time.perf_counter() - start, megabytes() - before, state]))


def spawn(*arguments):
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"PYTENSOR_FLAGS": f"base_compiledir={cache}", "BAYESPE_CACHE": ""}
        printed = subprocess.check_output([sys.executable, __file__, "--work", json.dumps(arguments)], env=environment)
    return json.loads(printed.splitlines()[-1])


if __name__ == "__main__":
    if sys.argv[1:2] == ["--work"]:
        sys.exit(work(*json.loads(sys.argv[2])))
    words = [word for word in sys.argv[1:] if word != "--alone"]
    for name, scale, compared in (run for run in RUNS if not words or run[0] in words):
        for side in ["ours", "peer"][: 1 + (compared and "--alone" not in sys.argv)]:
            seconds, memory, state = spawn(side, name, scale)
            print(f"{name} x{scale}, {side}: {seconds:.1f} s, {memory:.0f} MB; {state}", flush=True)
