"""The `mfrl` command. Each command imports what is slow to load, so that help and `list` start quickly."""

import ast
import io
import itertools
import re
import sys
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

from mf_agents import experiments
from mf_agents.experiments.labels import visible
from mf_agents.experiments.names import full_id, short_name
from mf_agents.experiments.outputs import claimed, foreign_files, refuse_foreign, results_subject
from mf_agents.experiments.sweeps.runs import Settings, qualified
from mf_envs import checks

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from mf_agents.experiments.reports.canvas import Look
    from mf_agents.experiments.reports.results import Results

RESULTS = Path("results")
SHOWN_FAILURES = 5
LONGEST_FOLDER_NAME = 80

app = typer.Typer(
    help="Solve and learn mean-field games and Markov games, and compare agents on exact scores.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
plot = typer.Typer(help="Draw a figure for a paper.", no_args_is_help=True, rich_markup_mode=None)
app.add_typer(plot, name="plot")


def _option(text: str, *names: str, metavar: str | None = None) -> object:
    return typer.Option(*names, help=text, metavar=metavar)


Env = Annotated[str, typer.Argument(metavar="ENV", help="An id from `mfrl list`, or your own module:name.")]
EnvSettings = Annotated[
    list[str] | None, _option("A setting of the env, as in horizon=10.", "--env", "-e", metavar="NAME=VALUE")
]
Out = Annotated[Path | None, _option("The folder to write. [default: one under results/]", metavar="DIR")]
Workers = Annotated[int | None, _option("Local processes. [default: one for each core]", metavar="N")]
Scheduler = Annotated[str | None, _option("Run on the workers of this Dask scheduler.", metavar="ADDRESS")]
TimeLimit = Annotated[float | None, _option("Stop a run, as failed, after this long.", metavar="SECONDS")]
TensorBoard = Annotated[bool, _option("Log each run under tensorboard/ in the folder.", "--tensorboard")]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A results folder.")]
Latest = Annotated[bool, _option("Show only the last sweep that ran there.", "--latest")]
OnlyEnvs = Annotated[list[str] | None, _option("Show only this env.", "--env", metavar="LABEL")]
OnlyAgents = Annotated[list[str] | None, _option("Show only this agent.", "--agent", metavar="LABEL")]
Size = Annotated[str | None, _option("A figure's size in inches, as in 3.3x2.5.", metavar="WxH")]
Style = Annotated[list[str] | None, _option("A Matplotlib style's name or file.", metavar="NAME")]
FigureFile = Annotated[
    Path | None, _option("The file to write; without a suffix, PNG and PDF.", metavar="FILE")
]
PolicyFile = Annotated[
    Path, typer.Argument(metavar="POLICY.npz", help="A saved policy, as from `mfrl solve`.")
]
Steps = Annotated[list[int] | None, _option("Show this step in a panel of its own.", "--step", metavar="H")]
Scenarios = Annotated[
    list[str] | None, _option("Show these shocks, as in 0,1,1.", "--scenario", metavar="Z,Z")
]


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Bad input ends a command with a message, and no traceback."""
    # A label may hold a letter that the terminal's encoding lacks.
    cast(io.TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")
    try:
        yield
    except KeyboardInterrupt:
        print("Stopped. Any finished runs are kept, and the same command goes on.", file=sys.stderr)
        raise typer.Exit(130) from None
    except (ValueError, TypeError, OSError, FloatingPointError, MemoryError) as error:
        print(*map(visible, f"Error: {error}".split("\n")), sep="\n", file=sys.stderr)
        raise typer.Exit(1) from None


@app.command("list")
@_plain_errors()
def list_names(names: Annotated[list[str] | None, typer.Argument(metavar="[NAME]")] = None) -> None:
    """List the envs and agents, or the settings of one."""
    if names:
        from mf_agents.experiments.listing import describe

        print(*map(describe, names), sep="\n\n")
        return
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
    print("`mfrl list NAME` shows the settings of one.")


@app.command()
@_plain_errors()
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
    size: Size = None,
    style: Style = None,
) -> None:
    """Find a known model's equilibrium and social optimum."""
    look = _look(size, style)
    out = _solution_folder(env, _settings(env_settings), out)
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
    solution.write(out, **look)
    print(f"Policies and plots are in {out}")


@app.command()
@_plain_errors()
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
    horizon: Annotated[int | None, _option("The steps in an episode of a simulator.", metavar="H")] = None,
    mean_field: Annotated[
        bool, _option("The PettingZoo env is a crowd of like agents.", "--mean-field")
    ] = False,
    given: Annotated[str | None, _option("What learners know of a model: sizes, reward or class.")] = None,
    score_episodes: Annotated[
        float | None, _option("The samples for each score of an env without a model.", metavar="N")
    ] = None,
    keep_policies: Annotated[bool, _option("Store each run's final policy.", "--keep-policies")] = False,
    time_limit: TimeLimit = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    tensorboard: TensorBoard = False,
) -> None:
    """Run agents on equal budgets, and score them."""
    keys = {
        "horizon": horizon,
        "mean_field": mean_field,
        "given": given,
        "score_episodes": score_episodes,
        "keep_policies": keep_policies,
        "time_limit": time_limit,
        "instances": instances,
        "concept": concept,
        "objective": objective,
        "points": points,
    }
    results = experiments.compare(
        {"id": env, "settings": _settings(env_settings)},
        _agent_tables(agents, _settings(settings), _pairs(labels)),
        out or _default_folder("compare", env, {}),
        episodes=episodes,
        seeds=seeds,
        workers=workers,
        scheduler=scheduler,
        progress_bar=True,
        tensorboard=tensorboard,
        **{name: value for name, value in keys.items() if value is not None},
    )
    _finish(results)


@app.command()
@_plain_errors()
def run(
    sweep: Annotated[Path, typer.Argument(metavar="SWEEP.toml")],
    out: Out = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    tensorboard: TensorBoard = False,
    time_limit: TimeLimit = None,
) -> None:
    """Run a sweep file, or finish one that was stopped."""
    out = out or RESULTS / sweep.stem
    results = experiments.run_sweep(
        sweep,
        out,
        workers=workers,
        scheduler=scheduler,
        progress_bar=True,
        tensorboard=tensorboard,
        time_limit=time_limit,
    )
    _finish(results)


@app.command()
@_plain_errors()
def report(
    folder: Folder,
    latest: Latest = False,
    envs: OnlyEnvs = None,
    agents: OnlyAgents = None,
    size: Size = None,
    style: Style = None,
) -> None:
    """Write a results folder's tables and learning curves."""
    look = _look(size, style)
    _show(experiments.report(folder, latest=latest, envs=envs or (), agents=agents or (), **look))


@app.command()
@_plain_errors()
def table(
    folder: Folder,
    latest: Latest = False,
    envs: OnlyEnvs = None,
    agents: OnlyAgents = None,
    digits: Annotated[int, _option("Significant digits.", metavar="N")] = 3,
    out: Annotated[
        Path | None, _option("The files to write, less .md, .tex and .csv.", metavar="STEM")
    ] = None,
) -> None:
    """Write a table of agents against games, with the best in bold."""
    from mf_agents.experiments.reports.tables import table_files

    scores = experiments.score_table(_selected(folder, latest, envs, agents), digits)
    stem = re.sub(r"\.(md|tex|csv)$", "", str(out or folder / "agents-by-games"))
    scores.show()
    with claimed(table_files(stem), results_subject(folder, Path(stem))):
        scores.write(stem)
    print(f"See {stem}.md, .tex and .csv")


@plot.command("curves")
@_plain_errors()
def plot_curves(
    folder: Folder,
    x: Annotated[str | None, _option("episodes, iterations or seconds.", "--x", metavar="COST")] = None,
    iterates: Annotated[
        bool, _option("A planner's iterates, and not its best so far.", "--iterates")
    ] = False,
    latest: Latest = False,
    envs: OnlyEnvs = None,
    agents: OnlyAgents = None,
    size: Size = None,
    style: Style = None,
    out: FigureFile = None,
) -> None:
    """Scores against episodes, iterations or seconds."""
    figure = experiments.plot_curves(
        _selected(folder, latest, envs, agents), x, best=not iterates, **_look(size, style)
    )
    out = out or folder / f"score-by-{x or 'cost'}"
    _save(figure, out, results_subject(folder, out))


@plot.command("setting")
@_plain_errors()
def plot_setting(
    folder: Folder,
    name: Annotated[
        str, typer.Argument(metavar="NAME", help="A setting of an env or an agent, or episodes.")
    ],
    latest: Latest = False,
    envs: OnlyEnvs = None,
    agents: OnlyAgents = None,
    size: Size = None,
    style: Style = None,
    out: FigureFile = None,
) -> None:
    """Final scores against a swept setting."""
    figure = experiments.plot_setting(_selected(folder, latest, envs, agents), name, **_look(size, style))
    out = out or folder / _file_name(f"final-score-by-{name}")
    _save(figure, out, results_subject(folder, out))


@plot.command("flow", help="The density that a saved policy causes.")
@plot.command("policy", help="What a saved policy does in each state.")
@_plain_errors()
def plot_policy(
    context: typer.Context,
    env: Env,
    policy: PolicyFile,
    env_settings: EnvSettings = None,
    steps: Steps = None,
    scenarios: Scenarios = None,
    size: Size = None,
    style: Style = None,
    out: FigureFile = None,
) -> None:
    from mf_agents.experiments.solutions import mean_field_model
    from mf_envs import load_policy
    from mf_envs.storage import identity

    draw = experiments.plot_flow if context.info_name == "flow" else experiments.plot_policy
    model = mean_field_model(env, _settings(env_settings))
    shocks = None if scenarios is None else list(map(_shocks, scenarios))
    figure = draw(model, load_policy(policy), steps=steps, scenarios=shocks, **_look(size, style))
    _save(figure, out or policy.with_name(f"{policy.stem}-{context.info_name}"), identity.digest(model))


@plot.command("animation")
@_plain_errors()
def plot_animation(
    env: Env,
    policy: PolicyFile,
    env_settings: EnvSettings = None,
    scenario: Annotated[str | None, _option("Follow these shocks, as in 0,1,1.", metavar="Z,Z")] = None,
    size: Size = None,
    style: Style = None,
    out: Annotated[Path | None, _option("The GIF to write.", metavar="FILE")] = None,
) -> None:
    """The density that a saved policy causes, step by step."""
    from mf_agents.experiments.reports.canvas import save_animation
    from mf_agents.experiments.solutions import mean_field_model
    from mf_envs import load_policy
    from mf_envs.storage import identity

    out = out or policy.with_name(f"{policy.stem}-flow.gif")
    if out.suffix.lower() != ".gif":
        raise ValueError(f"the animation is a GIF, so --out must end in .gif; got {out}")
    model = mean_field_model(env, _settings(env_settings))
    saved, shocks = load_policy(policy), _shocks(scenario) if scenario else None
    model.discretize().rules(saved)  # a policy of another game is the first thing to refuse
    with claimed([out], identity.digest(model)):
        save_animation(experiments.animate_flow(model, saved, scenario=shocks, **_look(size, style)), out)
    print(f"See {out}")


@app.command()
@_plain_errors()
def reproduce(
    name: Annotated[str, typer.Argument(metavar="NAME", help="A reproduction from `mfrl list`.")],
    quick: Annotated[bool, _option("Small games and budgets, for a first look.", "--quick")] = False,
    out: Out = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Rerun an experiment of the papers."""
    out = out or RESULTS / (f"{name}-quick" if quick else name)
    results, summary = experiments.reproduce(
        name, out, quick=quick, workers=workers, scheduler=scheduler, progress_bar=True
    )
    if summary is None:
        _finish(results)
    else:
        summary.show()
        print(f"See {name}.png and {name}.md in {out}")


def _selected(folder: Path, latest: bool, envs: list[str] | None, agents: list[str] | None) -> "Results":
    return experiments.read_results(folder).select(latest=latest, envs=envs or (), agents=agents or ())


def _look(size: str | None, style: list[str] | None) -> "Look":
    from mf_agents.experiments.reports.canvas import checked_look

    try:
        inches = None if size is None else tuple(map(float, re.split("[x×,]", size.lower())))
    except ValueError:
        raise ValueError(f"--size is a width and a height in inches, as in 3.3x2.5; got {size!r}") from None
    return checked_look(inches, style)


def _shocks(text: str) -> list[int]:
    if not re.fullmatch(r"\s*\d+([,\s]+\d+)*\s*", text):
        raise ValueError(f"--scenario is a shock for each step, as in 0,1,1; got {text!r}")
    return list(map(int, re.findall(r"\d+", text)))


def _save(figure: "Figure", path: Path, subject: str) -> None:
    from mf_agents.experiments.reports.canvas import figure_files, save_figure

    with claimed(figure_files(path), subject):
        save_figure(figure, path)
    print("See", " and ".join(map(str, figure_files(path))))


def _show(results: "Results") -> None:
    results.show()
    print(f"See results.csv, table.md and curves.png in {results.path}")


def _finish(results: "Results") -> None:
    from mf_agents.experiments.sweeps.folder import record_file

    _show(results)
    failures = results.failures
    for record in failures[:SHOWN_FAILURES]:
        where = record_file(results.path, record.run)
        print(
            visible(f"{record.labels}, seed {record.run.seed}: {record.message} ({where})"), file=sys.stderr
        )
    if failures:
        raise ValueError(
            f"{len(failures)} of {len(results.records)} runs failed. Their records hold the tracebacks, "
            "and the same command tries them again."
        )


def _agent_tables(agents: str, settings: dict[str, object], labels: dict[str, str]) -> list[Settings]:
    tables: list[Settings] = [{"name": name.strip(), "settings": {}} for name in agents.split(",")]
    by_name = {table["name"]: table for table in tables}
    # Settings for all come first, so that an agent's own override them.
    for path in sorted(settings, key=lambda path: "." in path):
        agent, _, name = path.rpartition(".")
        chosen = [by_name[checks.one_of("agent in --set", agent, by_name)]] if agent else tables
        for table in chosen:
            table["settings"][name] = settings[path]
    for agent, label in labels.items():
        by_name[checks.one_of("agent in --label", agent, by_name)]["label"] = label
    return tables


def _pairs(items: list[str] | None) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for item in items or ():
        name, equals, text = (part.strip() for part in item.partition("="))
        if not equals or name in pairs:
            raise ValueError(f"{name} is given twice" if equals else f"expected NAME=VALUE, got {item!r}")
        pairs[name] = text
    return pairs


def _settings(items: list[str] | None) -> dict[str, object]:
    return {name: _value(text) for name, text in _pairs(items).items()}


def _value(text: str) -> object:
    """A value as TOML or Python spells it; anything else is text."""
    with suppress(tomllib.TOMLDecodeError):
        return tomllib.loads(f"value = {text}")["value"]
    with suppress(ValueError, SyntaxError):
        return ast.literal_eval(text)
    return text


def _default_folder(command: str, env: str, settings: Settings) -> Path:
    name = _file_name(f"{command}-{qualified(short_name(full_id(env)), settings)}")
    return RESULTS / name[:LONGEST_FOLDER_NAME].rstrip("-")


def _solution_folder(env: str, settings: Settings, out: Path | None) -> Path:
    """Settled before the work is done. A default folder that is taken gives way to a numbered one."""
    from mf_agents.experiments.solutions import mean_field_model, solution_files
    from mf_envs.storage import identity

    first = out or _default_folder("solve", env, settings)
    if not first.exists():
        return first
    if not first.is_dir():
        raise ValueError(f"{first} is a file; a solution needs a folder")
    game = identity.digest(mean_field_model(env, settings))
    if out is not None:
        refuse_foreign(solution_files(out), game)
    folders = itertools.chain([first], (Path(f"{first}.{number}") for number in itertools.count(2)))
    return next(folder for folder in folders if not foreign_files(solution_files(folder), game))


def _file_name(text: str) -> str:
    return re.sub(r"\W+", "-", text)
