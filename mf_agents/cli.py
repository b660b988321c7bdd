"""The `mfrl` command. Each command imports what it needs, so that help and `list` start quickly."""

import ast
import io
import re
import sys
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from mf_agents import experiments

if TYPE_CHECKING:
    from mf_agents.experiments.folder import Results

RESULTS = Path("results")
SHOWN_FAILURES = 5

app = typer.Typer(
    help="Solve and learn mean-field games and Markov games, and compare agents on exact scores.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    # Rich's help formatter alone takes as long to import as everything else here.
    rich_markup_mode=None,
    # So does Pydantic, which Typer would load for `list` only to validate an unset --help.
    context_settings={"default_map": {"help": False, "list": {"help": False}}},
)


def _option(text: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=text, metavar=metavar)


Env = Annotated[str, typer.Argument(metavar="ENV", help="An id from `mfrl list`, or module:name of a model.")]
EnvSettings = Annotated[
    list[str] | None, _option("A setting of the env, as in horizon=10.", "--env", "-e", metavar="NAME=VALUE")
]
Out = Annotated[Path | None, _option("The folder to write. [default: one under results/]", metavar="DIR")]
Workers = Annotated[int | None, _option("Local processes. [default: one for each core]", metavar="N")]
Scheduler = Annotated[str | None, _option("Run on the workers of this Dask scheduler.", metavar="ADDRESS")]


@app.command("list")
def list_names() -> None:
    """List the environments, agents and reproductions."""
    from mf_agents.core.registry import AGENTS
    from mf_agents.experiments.reproductions import REPRODUCTIONS
    from mf_envs.registration import MARKOV_GAMES, MEAN_FIELD

    sections = {
        "Mean-field environments": dict.fromkeys(MEAN_FIELD, ""),
        "Markov games": dict.fromkeys(MARKOV_GAMES, ""),
        "Agents": {name: entry.summary for name, entry in AGENTS.items()},
        "Reproductions": REPRODUCTIONS,
    }
    for title, summaries in sections.items():
        print(title, *(f"  {name:<18}{text}".rstrip() for name, text in summaries.items()), "", sep="\n")


@app.command()
def solve(
    env: Env,
    env_settings: EnvSettings = None,
    method: Annotated[str, _option("The planner for the equilibrium.")] = "auto",
    objective: Annotated[str, _option("nash, social or both.")] = "both",
    tolerance: Annotated[float | None, _option("The absolute gap to stop at.")] = None,
    seconds: Annotated[float | None, _option("A time limit for each objective.")] = None,
    settings: Annotated[
        list[str] | None,
        _option("A planner setting, as in step_size=0.1.", "--set", "-s", metavar="NAME=VALUE"),
    ] = None,
    seed: Annotated[int, _option("Fixes the random restarts.")] = 0,
    out: Out = None,
) -> None:
    """Find a known model's equilibrium and social optimum."""
    with _plain_errors():
        out = out or _default_folder("solve", env)
        solution = experiments.solve_env(
            env,
            _settings(env_settings),
            method=method,
            objective=objective,
            tolerance=tolerance,
            seconds=seconds,
            seed=seed,
            settings=_settings(settings),
        )
        solution.show()
        solution.write(out)
        print(f"Policies and plots are in {out}")


@app.command()
def compare(
    env: Env,
    agents: Annotated[str, _option("Names from `mfrl list`, or module:Class.", metavar="A,B")],
    episodes: Annotated[float, _option("The budget of each run.", metavar="N")] = 10_000,
    seeds: Annotated[int, _option("Runs of each agent on each instance.", metavar="N")] = 5,
    out: Out = None,
    instances: Annotated[int | None, _option("Use the env's instances 0 to N-1.", metavar="N")] = None,
    env_settings: EnvSettings = None,
    settings: Annotated[
        list[str] | None,
        _option(
            "As in omle.epsilon=0.01; without AGENT, for all.", "--set", "-s", metavar="AGENT.NAME=VALUE"
        ),
    ] = None,
    labels: Annotated[
        list[str] | None, _option("An agent's name in tables and plots.", "--label", metavar="AGENT=TEXT")
    ] = None,
    concept: Annotated[str | None, _option("For Markov games: nash, cce or ce.")] = None,
    objective: Annotated[str | None, _option("For mean-field games: nash or social.")] = None,
    points: Annotated[int | None, _option("Scores on each learning curve. [default: 7]", metavar="N")] = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Run agents on equal budgets and score them exactly."""
    keys: dict[str, Any] = {
        "instances": instances,
        "concept": concept,
        "objective": objective,
        "points": points,
    }
    with _plain_errors():
        results = experiments.compare(
            {"id": env, "settings": _settings(env_settings)},
            _agent_tables(agents, _settings(settings), _pairs(labels)),
            out or _default_folder("compare", env),
            episodes=episodes,
            seeds=seeds,
            workers=workers,
            scheduler=scheduler,
            progress_bar=True,
            **{name: value for name, value in keys.items() if value is not None},
        )
        _finish(results)


@app.command()
def run(
    sweep: Annotated[Path, typer.Argument(metavar="SWEEP.toml")],
    out: Out = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Run a sweep file, or finish one that was stopped."""
    with _plain_errors():
        out = out or RESULTS / sweep.stem
        _finish(experiments.run_sweep(sweep, out, workers=workers, scheduler=scheduler, progress_bar=True))


@app.command()
def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    latest: Annotated[bool, _option("Show only the last sweep that ran there.", "--latest")] = False,
    envs: Annotated[list[str] | None, _option("Show only this env.", "--env", metavar="LABEL")] = None,
    agents: Annotated[list[str] | None, _option("Show only this agent.", "--agent", metavar="LABEL")] = None,
) -> None:
    """Write a results folder's tables and learning curves."""
    with _plain_errors():
        _show(experiments.report(folder, latest=latest, envs=envs or (), agents=agents or ()))


@app.command()
def reproduce(
    name: Annotated[str, typer.Argument(metavar="NAME", help="A reproduction from `mfrl list`.")],
    quick: Annotated[bool, _option("Small games and budgets, for a first look.", "--quick")] = False,
    out: Out = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Rerun an experiment of the papers."""
    with _plain_errors():
        out = out or RESULTS / (f"{name}-quick" if quick else name)
        results, table = experiments.reproduce(
            name, out, quick=quick, workers=workers, scheduler=scheduler, progress_bar=True
        )
        if table is None:
            _finish(results)
        else:
            table.show()
            print(f"See {name}.png and {name}.md in {out}")


def _show(results: "Results") -> None:
    results.show()
    print(f"See results.csv, table.md and curves.png in {results.path}")


def _finish(results: "Results") -> None:
    from mf_agents.experiments.escaping import visible
    from mf_agents.experiments.folder import record_file

    _show(results)
    failures = results.failures
    for record in failures[:SHOWN_FAILURES]:
        env, agent = results.labels_of(record.run)
        where = record_file(results.path, record.run)
        print(
            visible(f"{agent} on {env}, seed {record.run.seed}: {record.message} ({where})"), file=sys.stderr
        )
    if failures:
        raise ValueError(
            f"{len(failures)} of {len(results.records)} runs failed. Their records hold the tracebacks, "
            "and the same command tries them again."
        )


@contextmanager
def _plain_errors() -> Iterator[None]:
    # A label may hold a letter that the terminal's encoding lacks.
    cast(io.TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")
    try:
        yield
    except KeyboardInterrupt:
        print("Stopped. Any finished runs are kept, and the same command goes on.", file=sys.stderr)
        raise typer.Exit(130) from None
    except (ValueError, TypeError, OSError, FloatingPointError, MemoryError) as error:
        print(f"Error: {error}", file=sys.stderr)
        raise typer.Exit(1) from None


def _agent_tables(agents: str, settings: dict[str, Any], labels: dict[str, str]) -> list[dict[str, Any]]:
    from mf_envs.checks import one_of

    tables: list[dict[str, Any]] = [{"name": name.strip(), "settings": {}} for name in agents.split(",")]
    by_name = {table["name"]: table for table in tables}
    # Settings for all come first, so that an agent's own override them.
    for path in sorted(settings, key=lambda path: "." in path):
        agent, _, name = path.rpartition(".")
        for table in [by_name[one_of("agent in --set", agent, by_name)]] if agent else tables:
            table["settings"][name] = settings[path]
    for agent, label in labels.items():
        by_name[one_of("agent in --label", agent, by_name)]["label"] = label
    return tables


def _pairs(items: list[str] | None) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for item in items or ():
        name, equals, text = (part.strip() for part in item.partition("="))
        if not equals or name in pairs:
            raise ValueError(f"{name} is given twice" if equals else f"expected NAME=VALUE, got {item!r}")
        pairs[name] = text
    return pairs


def _settings(items: list[str] | None) -> dict[str, Any]:
    return {name: _value(text) for name, text in _pairs(items).items()}


def _value(text: str) -> Any:
    """A value as TOML or Python spells it; anything else is text."""
    with suppress(tomllib.TOMLDecodeError):
        return tomllib.loads(f"value = {text}")["value"]
    with suppress(ValueError, SyntaxError):
        return ast.literal_eval(text)
    return text


def _default_folder(command: str, env: str) -> Path:
    from mf_agents.experiments.environments import full_id, short_name

    return RESULTS / re.sub(r"\W+", "-", f"{command}-{short_name(full_id(env))}")
