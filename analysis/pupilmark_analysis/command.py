"""`pupilmark trace`. Its libraries are imported when it runs, so that --help works without the `analysis` extra."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pupilmark.cli.options import PATH_TYPE, html_option, json_option, overwrite_option, print_report, require_suffix
from pupilmark.errors import PupilmarkError
from pupilmark.log import log
from pupilmark.utils.output_policy import OutputPolicy
from pupilmark_analysis.stimuli import Stimulus, list_stimulus_files, read_stimuli
from pupilmark_analysis.timeline import DEFAULT_MAX_GAP_S

if TYPE_CHECKING:
    from pupilmark_analysis.study import Study


def _create_table_option(flag: str, name: str, help_text: str) -> Callable[[Any], Any]:
    return click.option(flag, name, type=PATH_TYPE, callback=require_suffix(".csv"), help=help_text)


@click.command()
@click.argument("records_paths", metavar="RECORDS...", type=PATH_TYPE, nargs=-1, required=True)
@click.option(
    "--stimulus",
    "--events",
    "stimulus_arguments",
    multiple=True,
    metavar="SECONDS|FILE|DIR",
    help="Light onset times such as 2.0,7.5, a file of them, an events table, or a BIDS events file or directory.",
)
@click.option("--flash", is_flag=True, help="Find the stimuli from the brightness of each recording's video.")
@click.option(
    "--duration",
    "duration_s",
    type=click.FloatRange(0, 3600),
    metavar="SECONDS",
    help="The duration of each stimulus that has none.",
)
@click.option("--condition", "conditions", multiple=True, help="Analyze only the events of this condition. Repeatable.")
@click.option(
    "--max-gap",
    "max_gap_s",
    type=click.FloatRange(0, 60),
    default=DEFAULT_MAX_GAP_S,
    show_default=True,
    metavar="SECONDS",
    help="Interpolate gaps up to this duration linearly, and flag them in the `filled` column.",
)
@_create_table_option(
    "--out", "table_path", "The table of samples.  [default: RECORDS as .trace.csv; study.trace.csv for several]"
)
@_create_table_option("--trials", "trials_path", "The table of trials.  [default: --out as .trials.csv]")
@_create_table_option("--averages", "averages_path", "The table of averages.  [default: --out as .averages.csv]")
@click.option(
    "--plot",
    "plot_path",
    type=PATH_TYPE,
    callback=require_suffix(".png", ".svg", ".pdf"),
    help="The plot.  [default: --out as .png]",
)
@html_option
@json_option
@overwrite_option
def trace(
    records_paths: tuple[Path, ...],
    stimulus_arguments: tuple[str, ...],
    flash: bool,
    duration_s: float | None,
    conditions: tuple[str, ...],
    max_gap_s: float,
    table_path: Path | None,
    trials_path: Path | None,
    averages_path: Path | None,
    plot_path: Path | None,
    html_path: Path | None,
    json_path: Path | None,
    overwrite: bool,
) -> None:
    """Convert the RECORDS of `pupilmark run` to cleaned pupil traces, blinks, light reflexes and their averages."""
    has_stimuli = flash or bool(stimulus_arguments)
    if flash and (stimulus_arguments or conditions):
        raise click.UsageError("--flash finds the stimuli itself; omit it, or omit --stimulus and --condition")
    if not has_stimuli and (trials_path or averages_path or conditions or duration_s is not None):
        raise click.UsageError("--trials, --averages, --condition and --duration need --stimulus or --flash")
    paths = list({path.resolve(): path for path in records_paths}.values())
    table_path = table_path or (
        paths[0].parent / f"{paths[0].stem}.trace.csv" if len(paths) == 1 else Path("study.trace.csv")
    )
    plot_path = plot_path or table_path.with_suffix(".png")
    if has_stimuli:
        stem = table_path.stem.removesuffix(".trace")
        trials_path = trials_path or table_path.with_name(f"{stem}.trials.csv")
        averages_path = averages_path or table_path.with_name(f"{stem}.averages.csv")
    output_paths = [path for path in (table_path, trials_path, averages_path, plot_path, html_path, json_path) if path]

    from pupilmark_analysis import html_report, plotting, pupillogram, tables

    other_inputs = list_stimulus_files(stimulus_arguments)
    with OutputPolicy("trace", paths, other_inputs=other_inputs, overwrite=overwrite) as policy:
        policy.claim_files(*output_paths)
        stimuli = _select_conditions(read_stimuli(stimulus_arguments), conditions)
        study = _analyze_records(paths, None if flash else stimuli, duration_s, max_gap_s)
        tables.write_sample_table(table_path, study)
        if trials_path and averages_path:
            tables.write_trial_table(trials_path, study)
            tables.write_average_table(averages_path, study)
        plotting.save_figure(plot_path, pupillogram.plot_pupillogram(subjects := study.list_subjects()))
        if len(subjects) > pupillogram.MAX_PANELS:
            log.warning(f"{plot_path}: shows only the {pupillogram.MAX_PANELS} longest traces; --html shows all")
        if html_path:
            html_report.write_html_report(html_path, study)
        print_report(study.report, json_path)
    _log_trial_warnings(study)
    log.info(f"wrote {', '.join(map(str, output_paths))}")


def _select_conditions(stimuli: list[Stimulus], conditions: tuple[str, ...]) -> list[Stimulus]:
    known = sorted({stimulus.condition for stimulus in stimuli})
    for condition in set(conditions).difference(known):
        raise PupilmarkError(f"--condition {condition}: no such event; the conditions are {known}")
    return [stimulus for stimulus in stimuli if not conditions or stimulus.condition in conditions]


def _analyze_records(
    paths: list[Path], stimuli: list[Stimulus] | None, duration_s: float | None, max_gap_s: float
) -> "Study":
    """`stimuli` is None to find them in the videos."""
    from pupilmark_analysis import flash, matching, records, study

    recordings = [recording for path in paths for recording in records.read_recordings(path)]
    if not any(len(recording.eyes) for recording in recordings):
        raise PupilmarkError(f"{paths[0]}: no eye in any record; check the video with `pupilmark run --pupils --draw`")
    matched, unmatched = matching.match_stimuli(recordings, stimuli or [])
    for recording in recordings:
        if stimuli is None:
            matched[recording] = flash.read_flashes(recording)
            if not matched[recording]:
                log.warning(f"{recording.source}: no flash in the video; give the times with --stimulus")
        matched[recording] = [
            replace(stimulus, duration_s=duration_s) if stimulus.duration_s is None else stimulus
            for stimulus in matched[recording]
        ]
    return study.analyze_study(matched, unmatched, max_gap_s)


def _log_trial_warnings(study: "Study") -> None:
    trials = study.report.reflexes
    if counts := Counter(trial.reason for trial in trials if trial.reason):
        reasons = ", ".join(f"{count} {reason}" for reason, count in counts.most_common())
        log.warning(f"{counts.total()} of {len(trials)} trials are invalid: {reasons}")
    if any(trial.duration_s is None and trial.pipr_percent is not None for trial in trials):
        log.warning("a stimulus without a duration is taken as a brief flash; for a longer light, give --duration")
