"""The command line. Only argparse is imported until a command runs."""

import argparse
import os
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module

from bayespe.errors import BayespeError

#: Exit statuses. 2 is argparse's for bad input, and is ours too.
STATUS = {"passed": 0, "failed": 1, "error": 2, "inconclusive": 3, "interrupted": 130}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="bayespe", description="Bayesian point estimates for a PyMC model, checked against the exact posterior."
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, text: str, model: str | None = "model") -> argparse.ArgumentParser:
        own = commands.add_parser(name, help=text, description=text)
        if model:
            own.add_argument(
                model, metavar="MODEL", help="a name from 'bayespe models', or a .py file with a function model(...)"
            )
            own.add_argument(
                "--column",
                action="append",
                default=[],
                metavar="ARG=COLUMN",
                help="the column for an argument of model(...)",
            )
            own.add_argument(
                "--set",
                action="append",
                default=[],
                metavar="ARG=VALUE",
                help="a constant, or a list such as 1,2,3, for an argument",
            )
            own.add_argument("--decimal", choices=[".", ","], help="the decimal mark, where a file leaves it in doubt")
            own.add_argument("--sheet", help="the sheet of a workbook; by default the first that has the columns")
        own.add_argument("--json", action="store_true", help="print JSON at full precision, and nothing else")
        return own

    def outputs(own: argparse.ArgumentParser) -> None:
        own.add_argument("--csv", metavar="FILE", help="write the table of estimates")
        own.add_argument("--save", metavar="FILE", help="save the posterior as netCDF")
        own.add_argument("--report", metavar="FILE", help="write a self-contained HTML page")

    def draws(own: argparse.ArgumentParser) -> None:
        own.add_argument("draws", nargs="+", metavar="DRAWS", help="ArviZ netCDF, or CSV files, CmdStan's or plain")
        own.add_argument("--data", metavar="DATA", help="the data file that the draws were fitted to")

    command("models", "List the models that come with bayespe.", model=None)
    for name, text in (
        ("fit", "Sample a model with NUTS, and check the draws."),
        ("exact", "Solve a model in closed form or by quadrature."),
    ):
        own = command(name, text)
        own.add_argument(
            "data",
            nargs="?",
            metavar="DATA",
            help="a CSV, TSV, xlsx or Parquet file, whose columns go to model(...) by name",
        )
        own.add_argument("--seed", type=int, help="the same seed gives the same numbers")
        outputs(own)
        own.add_argument("--by", metavar="COLUMN", help="fit each group of rows by itself")
        own.add_argument("--scheduler", metavar="ADDRESS", help="with --by: a running Dask scheduler")
        own.add_argument(
            "--checkpoint", metavar="FOLDER", help="with --by: keep finished work here, and resume from it"
        )
        own.set_defaults(draws=1000, chains=4)
        if name == "fit":
            own.add_argument("--draws", type=int, default=1000, help="draws in each chain (default 1000)")
            own.add_argument("--chains", type=int, default=4, help="default 4")
            own.add_argument(
                "--precision", type=float, help="sample until errors are below this fraction of the posterior sd"
            )
            own.add_argument("--target-accept", type=float, help="the acceptance rate that the step size aims for")
            own.add_argument("--tune", type=int, help="warm-up draws in each chain")
            own.add_argument(
                "--initval", action="append", metavar="NAME=VALUE", help="where a variable starts: a number, or 1,2,3"
            )
            own.add_argument("--time-limit", type=float, metavar="SECONDS", help="stop sampling after so long")
    own = command("summarise", "Estimate from draws that any sampler made.", model="--model")
    draws(own)
    outputs(own)

    def repeating(name: str, text: str, without_at: str) -> argparse.ArgumentParser:
        own = command(name, text)
        own.add_argument(
            "data", nargs="?", metavar="DATA", help="a data file, which sets the size and the covariates of a data set"
        )
        own.add_argument(
            "--at",
            action="append",
            default=[],
            metavar="NAME=POINTS",
            help=f"true values, as START:STOP:COUNT or a list; NAME[0] is an element; by default {without_at}",
        )
        own.add_argument("--seed", type=int, help="the same seed gives the same numbers")
        own.add_argument("--plot", metavar="FILE", help="save the curves as a picture")
        return own

    own = repeating("power", "Give the chance that a study succeeds.", "averaged over the prior")
    own.add_argument("--event", required=True, help="a condition on the variables, such as 'treated > control'")
    own.add_argument("--level", type=float, default=0.975, help="the probability that it must exceed (default 0.975)")
    own.add_argument("--simulations", type=int, help="data sets for each point, where they must be simulated")
    own = repeating("risk", "Compare estimation rules by their risk.", "across the prior")
    own.add_argument(
        "--rule",
        action="append",
        help="bayes, map, mean, median, mle or moments; may be repeated (default: bayes, map and mle)",
    )
    own.add_argument(
        "--loss",
        default="squared",
        help="squared, absolute, relative, stein, pinball:Q, linex:C, huber:DELTA or zero-one:TOLERANCE",
    )
    own.add_argument("--bayes", action="store_true", help="give the Bayes risk instead")
    own = command("validate", "Test draws against their model. Exits with 0 if passed, 1 if failed, 3 if inconclusive.")
    draws(own)
    own.add_argument("--alpha", type=float, default=0.001, help="the false-alarm rate (default 0.001)")
    own.add_argument("--ignore-extra", action="store_true", help="pass over variables that the model lacks")
    own.add_argument("--plot", metavar="FILE", help="save the ECDF difference as a picture")
    own = command(
        "check", "Run a sampler over the suite. Exits with 0 if passed, 1 if failed, 3 if inconclusive.", model=None
    )
    own.add_argument(
        "sampler",
        metavar="SAMPLER",
        help="bayespe, nutpie, pymc, metropolis, slice, demetropolisz, numpyro, blackjax, emcee, or FILE.py[:FUNCTION]",
    )
    own.add_argument("--only", action="append", metavar="MODEL", help="one model of the suite; may be repeated")
    own.add_argument("--alpha", type=float, default=0.001, help="the false-alarm rate (default 0.001)")
    own.add_argument("--seed", type=int)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.version:
        print(import_module("bayespe").__version__)
        return 0
    if options.command is None:
        parser.print_help()
        return STATUS["error"]
    os.environ.setdefault("MPLBACKEND", "agg")
    try:
        return int(import_module("bayespe.cli.commands").run(options))
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return STATUS["interrupted"]
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except Exception as error:
        if os.environ.get("BAYESPE_TRACEBACK"):
            raise
        print(f"bayespe: {_explained(error, options)}", file=sys.stderr)
        return STATUS["error"]


def _explained(error: Exception, options: argparse.Namespace) -> str:
    """An error in the user's own file comes with its line."""
    if isinstance(error, BayespeError):
        return str(error)
    own = str(getattr(options, "model", None) or getattr(options, "sampler", "")).partition(".py")[0] + ".py"
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename.endswith(own)]
    where = f"{own}, line {lines[-1]}: " if lines else ""
    first_line = str(error).strip().partition("\n")[0]
    return f"{where}{type(error).__name__}: {first_line} (set BAYESPE_TRACEBACK=1 for the traceback)"
