"""What each command does. Each returns its text, the same as JSON, and its exit status."""

import argparse
import inspect
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import bayespe as bpe
from bayespe import catalogue
from bayespe.cli import STATUS
from bayespe.cli.output import as_json, save_figure, write_csv
from bayespe.errors import InputError
from bayespe.files import replacing
from bayespe.names import unused

type Result = tuple[Callable[[], str], Callable[[], Any], int]

_LOSSES = {
    "squared": "Squared", "absolute": "Absolute", "relative": "RelativeSquared", "stein": "Stein", "pinball": "Pinball",
    "linex": "Linex", "huber": "Huber", "zero-one": "ZeroOne",
}  # fmt: skip

_FOR_ONE = ("precision", "target_accept", "tune", "initval", "time_limit")


def run(options: argparse.Namespace) -> int:
    if options.command in ("validate", "summarise"):
        from bayespe.readers.draw_files import expanded

        options.draws = expanded(options.draws)
    _check_outputs(options)
    command = {
        "models": _models,
        "fit": _estimate,
        "exact": _estimate,
        "summarise": _summarise,
        "risk": _risk,
        "power": _power,
        "validate": _validate,
        "check": _check,
    }[options.command]
    with redirect_stdout(sys.stderr):  # Whatever a user's file prints is not our output.
        text, record, status = command(options)
        output = as_json(record()) if options.json else text()
    print(output.encode(sys.stdout.encoding or "utf-8", "replace").decode(sys.stdout.encoding or "utf-8"))
    return status


def _check_outputs(options: argparse.Namespace) -> None:
    """Before any work: no output may lack its folder, or take the place of an input or of another output."""
    sources = [getattr(options, name, None) for name in ("model", "data")] + (
        options.draws if options.command in ("validate", "summarise") else []
    )
    taken = [Path(path).resolve() for path in sources if path]
    for name in ("csv", "save", "report", "plot"):
        if path := getattr(options, name, None):
            if (target := Path(path).resolve()) in taken:
                raise InputError(f"--{name} cannot write {path}: that would replace an input or another output.")
            if target.is_dir() or not target.parent.is_dir():
                raise InputError(f"--{name} cannot write {path}: it must be a file in a folder that exists.")
            taken.append(target)


def _models(options: argparse.Namespace) -> Result:
    titles = catalogue.titles()
    return lambda: "\n".join(f"{name:24}{title}" for name, title in titles.items()), lambda: titles, 0


def _estimate(options: argparse.Namespace) -> Result:
    from bayespe.cli.inputs import gather

    inputs = gather(options)
    if options.by:
        return _by_group(inputs, options)
    if options.scheduler or options.checkpoint:
        raise InputError("--scheduler and --checkpoint go with --by.")
    model = inputs.model()
    if options.command == "exact":
        return _shown(bpe.exact(model), inputs, options)
    request = {name: getattr(options, name) for name in ("draws", "chains", "seed", *_FOR_ONE)}
    request["initvals"] = dict(map(_initial_value, request.pop("initval") or ()))
    return _shown(bpe.fit(model, **request), inputs, options)


def _initial_value(text: str) -> tuple[str, Any]:
    name, _, values = text.partition("=")
    try:
        numbers = list(map(float, values.split(",")))
    except ValueError:
        raise InputError(f"--initval takes NAME=NUMBER or NAME=1,2,3, not '{text}'.") from None
    return name.strip(), numbers if len(numbers) > 1 else numbers[0]


def _summarise(options: argparse.Namespace) -> Result:
    from bayespe.cli.inputs import gather
    from bayespe.model.read import read
    from bayespe.readers.draw_files import read_draws

    if not options.model and (options.data or options.column or options.set):
        raise InputError("--data, --column and --set go with --model.")
    inputs = gather(options) if options.model else None
    model = inputs.model() if inputs else None
    draws = read_draws(options.draws, read(model) if inputs else None, options.decimal, ignore_extra=True)
    return _shown(bpe.from_draws(draws, model), inputs, options)


def _shown(posterior: Any, inputs: Any, options: argparse.Namespace) -> Result:
    """Write the files that were asked for. ``inputs`` is None for draws that came without a model."""
    notes, seed = inputs.notes if inputs else [], posterior.seed
    if options.save:
        posterior.save(options.save)
    if options.csv:
        write_csv(posterior.summary().rename_axis("parameter"), options.csv)
    if options.report:
        from bayespe.plots.report import page

        constants = [f"Set: {', '.join(options.set)}"] * bool(options.set)
        title = (options.model or options.draws[0]) + (f" on {options.data}" if options.data else "")
        with replacing(options.report) as draft:
            source = _source_of(inputs, options) if inputs else ""
            draft.write_text(page(title, source, posterior, seed, notes + constants), "utf-8")

    def record() -> dict[str, Any]:
        found = posterior.diagnostics
        return {
            "method": posterior.method,
            "seed": seed,
            "estimates": posterior.summary().to_dict("index"),
            "exact": posterior.description,
            "validation": posterior.validation and _verdict(posterior.validation),
            "diagnostics": found
            and dict(zip(("r_hat", "ess"), found.worst(), strict=True))
            | {"divergences": found.divergences, "problems": found.problems},
            "missing": {inputs.columns[name]: count for name, count in inputs.missing.items()} if inputs else {},
            "notes": notes + posterior.notes,
        }

    return lambda: "\n".join([*notes, repr(posterior)]), record, 0


def _source_of(inputs: Any, options: argparse.Namespace) -> str:
    try:
        named = inputs.build.__name__ != "<lambda>"
        return inspect.getsource(inputs.build) if named else Path(options.model).read_text("utf-8")
    except (OSError, TypeError):
        return inputs.model().str_repr()


def _by_group(inputs: Any, options: argparse.Namespace) -> Result:
    from bayespe.cli.groups import fit_groups

    for name in ("save", "report", *_FOR_ONE):
        if getattr(options, name, None) is not None:
            raise InputError(f"--{name.replace('_', '-')} is for one posterior, and does not go with --by.")
    fits = fit_groups(inputs, options)
    table = fits.summary()
    table = table.rename_axis([unused(options.by, ["parameter", *table.columns]), "parameter"])
    if options.csv:
        write_csv(table, options.csv)

    def record() -> dict[str, Any]:
        return {"seed": fits.seed, "estimates": table.reset_index().to_dict("records"), "notes": inputs.notes}

    return lambda: "\n".join([*inputs.notes, repr(fits)]), record, STATUS["error"] * (len(fits.reasons) == len(fits))


def _verdict(found: Any) -> dict[str, Any]:
    keys = ("verdict", "p_value", "alpha", "findings", "detectable_shift", "detectable_scale", "tested", "unseen")
    return {key: getattr(found, key) for key in keys} | {"table": found.table.to_dict("index")}


def _risk(options: argparse.Namespace) -> Result:
    from bayespe.cli.inputs import gather
    from bayespe.cli.questions import true_values

    name, _, number = options.loss.lower().replace("_", "-").partition(":")
    try:
        loss = getattr(bpe.losses, _LOSSES[name])(*([float(number)] if number else []))
    except InputError:
        raise
    except (KeyError, TypeError, ValueError):
        raise InputError(f"'{options.loss}' is not a loss; see 'bayespe risk --help'.") from None
    model, rules = gather(options).model(), options.rule or ["bayes", "map", "mle"]
    if options.bayes:
        found = bpe.bayes_risk(model, rules, loss, seed=options.seed)
    else:
        at = true_values(options.at, model) or _across_prior(model)
        found = bpe.risk(model, rules, loss, at=at, seed=options.seed)
    if options.plot:
        save_figure(found.plot(), options.plot)
    return (
        lambda: repr(found),
        lambda: {
            "method": found.method,
            "risk": found.table.to_dict("list"),
            "dominance": found.dominance,
            "notes": found.notes,
        },
        0,
    )


def _power(options: argparse.Namespace) -> Result:
    from bayespe.cli.inputs import gather
    from bayespe.cli.questions import event_of, true_values

    inputs = gather(options)
    model = inputs.model()
    found = bpe.power(
        model,
        event_of(options.event, model),
        level=options.level,
        at=true_values(options.at, model) or None,
        seed=options.seed,
        simulations=options.simulations,
    )
    if options.plot:
        save_figure(found.plot(), options.plot)
    notes = [*inputs.notes, *found.notes]
    return (
        lambda: "\n".join([*inputs.notes, repr(found)]),
        lambda: {"method": found.method, "level": found.level, "power": found.table.to_dict("list"), "notes": notes},
        0,
    )


def _across_prior(model: Any) -> dict[str, Any]:
    """The central 98% of the first variable's prior, with the others at their medians."""
    import numpy as np

    from bayespe.model.read import read
    from bayespe.solvers.prior import draw_prior

    spec = read(model)
    if any(map(spec.shape, spec.parameters)):
        raise InputError(
            "Risk curves on the command line are for scalar parameters. Use --bayes, or bayespe.risk in Python."
        )
    try:
        draws = draw_prior(spec, 10_000, np.random.default_rng(0))
    except bpe.Unavailable:
        raise InputError(
            "The prior gives no range to cover. Give the points with --at NAME=START:STOP:COUNT."
        ) from None
    first, *others = draws
    ends = [
        float(f"{end:.2g}") if abs(end) < 10 * np.ptp(draws[first]) else end
        for end in np.quantile(draws[first], [0.01, 0.99])
    ]
    low, high = np.clip(ends, draws[first].min(), draws[first].max())
    return {first: np.linspace(low, high, 21)} | {name: np.median(draws[name]) for name in others}


def _validate(options: argparse.Namespace) -> Result:
    from bayespe.cli.inputs import gather
    from bayespe.model.read import read
    from bayespe.readers.draw_files import read_draws

    model = gather(options).model()
    found = bpe.validate(
        read_draws(options.draws, read(model), options.decimal, options.ignore_extra), model, alpha=options.alpha
    )
    if options.plot:
        save_figure(found.plot(), options.plot)
    return lambda: repr(found), lambda: _verdict(found), STATUS[found.verdict]


def _check(options: argparse.Namespace) -> Result:
    path, is_file, function = options.sampler.partition(".py")
    sampler = options.sampler
    if is_file and (sampler := catalogue.run_file(path + is_file).get(function.lstrip(":") or "sampler")) is None:
        raise InputError(
            f"{path}.py defines no function '{function.lstrip(':') or 'sampler'}'. Name it as {path}.py:FUNCTION."
        )
    report = bpe.check_sampler(sampler, alpha=options.alpha, seed=options.seed, models=options.only)
    return (
        lambda: repr(report),
        lambda: {"verdict": report.verdict, "models": report.table.to_dict("index")},
        STATUS[report.verdict],
    )
