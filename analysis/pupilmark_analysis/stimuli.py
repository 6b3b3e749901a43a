"""Stimuli from --stimulus values: lists of times, events tables and BIDS events files."""

import math
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from pupilmark.errors import PupilmarkError
from pupilmark.log import log
from pupilmark_dataset.readers.delimited_text import Row, normalize_name, read_table_with_header, read_whitespace_rows

BIDS_EVENTS_PATTERN = "*_events.tsv"
_TIME_COLUMNS = ("stimulus_s", "time_s", "time_(s)", "time(s)", "onset", "onset_s", "onset_(s)", "time")
_COLUMN_ALIASES = {
    "time": _TIME_COLUMNS,
    "duration": ("duration_s", "duration", "duration_(s)", "duration(s)"),
    "condition": ("condition", "trial_type", "event"),
    "source": ("source", "records", "recording", "file", "video"),
    "participant": ("participant", "participant_id", "subject"),
}
_MISSING_VALUES = ("", "n/a")
_NUMBER = r"(\d+(\.\d*)?|\.\d+)"


@dataclass(frozen=True)
class Stimulus:
    time_s: float
    """Seconds from the start of the recording, or Unix seconds. NaN for an onset of n/a."""
    duration_s: float | None = None
    condition: str = ""
    source: str = ""
    """The name of the recording that it belongs to; empty for all of them."""
    participant: str = ""
    bids_path: Path | None = None
    """The BIDS events file that lists it, whose name selects the recordings."""


def list_stimulus_files(arguments: Iterable[str]) -> list[Path]:
    """Return the files that `arguments` name. A directory stands for the BIDS events files under it."""
    return [path for argument in arguments for path in _expand_argument(argument)]


def _expand_argument(argument: str) -> list[Path]:
    path = Path(argument)
    if _is_time_list(argument) or not path.is_dir():
        return [path] if not _is_time_list(argument) and path.exists() else []
    return sorted(path.rglob(BIDS_EVENTS_PATTERN))


def _is_time_list(argument: str) -> bool:
    return bool(re.fullmatch(rf"{_NUMBER}([,;\s]+{_NUMBER})*", argument.strip()))


def read_stimuli(arguments: Iterable[str]) -> list[Stimulus]:
    """Return the distinct stimuli of `arguments`: lists of seconds, files or directories. Raises PupilmarkError."""
    stimuli: list[Stimulus] = []
    for argument in arguments:
        if _is_time_list(argument):
            if any(re.fullmatch(r"\d+,\d+", part) for part in re.split(r"[;\s]+", argument)):
                raise PupilmarkError(
                    f"--stimulus {argument}: one time or two? Write a decimal point, as in 2.5 or 2.0,5.0"
                )
            stimuli += [Stimulus(float(text)) for text in re.split(r"[,;\s]+", argument.strip())]
        elif paths := _expand_argument(argument):
            stimuli += [stimulus for path in paths for stimulus in _read_stimulus_file(path)]
        else:
            raise PupilmarkError(
                f"--stimulus {argument}: neither seconds nor a file, nor a directory with {BIDS_EVENTS_PATTERN} files; "
                "expected times such as 2.0,7.5"
            )
    _warn_of_similar_labels({stimulus.condition for stimulus in stimuli})
    _warn_of_similar_labels({stimulus.participant for stimulus in stimuli})
    return list(dict.fromkeys(stimuli))


def _warn_of_similar_labels(labels: set[str]) -> None:
    label_by_key: dict[str, str] = {}
    for label in sorted(labels):
        other = label_by_key.setdefault(unicodedata.normalize("NFKC", label).casefold(), label)
        if other != label:
            log.warning(f"the stimuli have both {other!r} and {label!r}, which are averaged apart")


def _read_stimulus_file(path: Path) -> list[Stimulus]:
    if table := read_table_with_header(path, _TIME_COLUMNS.__contains__):
        stimuli = _pair_on_and_off(path, _parse_table(*table))
    else:
        stimuli = _parse_time_list(path)
    is_bids = path.match(BIDS_EVENTS_PATTERN)
    if not stimuli and not (is_bids and table):  # a BIDS run may have no events
        raise PupilmarkError(f"{path}: no times; expected one on each line, or a column called time_s")
    return [replace(stimulus, bids_path=path) for stimulus in stimuli] if is_bids else stimuli


def _parse_table(header: Row, rows: list[Row]) -> list[Stimulus]:
    indices = {
        key: next((header.fields.index(name) for name in names if name in header.fields), None)
        for key, names in _COLUMN_ALIASES.items()
    }
    if indices["duration"] is None and (others := [name for name in header.fields if name.startswith("duration")]):
        raise header.create_error(f"a column {others[0]}; expected seconds, in a column called duration_s")
    stimuli = []
    for row in rows:
        cells = {key: row.fields[index] for key, index in indices.items() if index is not None and row.fields[index:]}
        time = math.nan if cells.get("time", "").lower() == "n/a" else row.parse_number(cells.get("time", ""))
        cells = {key: text for key, text in cells.items() if text.lower() not in _MISSING_VALUES}
        duration_s = row.parse_number(cells["duration"]) if "duration" in cells else None
        if duration_s is not None and duration_s < 0:
            raise row.create_error(f"a duration of {duration_s:g} s; expected 0 or more, or n/a")
        if indices["source"] is not None and "source" not in cells:
            raise row.create_error("no source; name the recording in every row, or remove the column")
        texts = (cells.get(key, "") for key in ("condition", "source", "participant"))
        stimuli.append(Stimulus(time, duration_s, *texts))  # type: ignore[arg-type]
    return stimuli


def _pair_on_and_off(path: Path, events: list[Stimulus]) -> list[Stimulus]:
    """Merge each event such as `light_off` into the `light_on` before it, as that stimulus's duration."""
    stimuli: list[Stimulus] = []
    open_indices: dict[tuple[str, str, str], int] = {}
    for event in events:
        name = normalize_name(event.condition)
        on_name = re.sub(r"(?<![a-z])off(set)?$", r"on\1", name)
        index = open_indices.pop((event.source, event.participant, on_name), None) if on_name != name else None
        if index is not None and stimuli[index].duration_s is None and event.time_s >= stimuli[index].time_s:
            stimuli[index] = replace(stimuli[index], duration_s=round(event.time_s - stimuli[index].time_s, 6))
        else:
            open_indices[event.source, event.participant, name] = len(stimuli)
            stimuli.append(event)
    if len(stimuli) < len(events):
        log.info(f"{path}: took {len(events) - len(stimuli)} off events as the ends of the on events before them")
    return stimuli


def _parse_time_list(path: Path) -> list[Stimulus]:
    rows = [
        Row(path, row.line_number, [field.strip(',;"') for field in row.fields]) for row in read_whitespace_rows(path)
    ]
    header_indices = [index for index, row in enumerate(rows) if normalize_name(" ".join(row.fields)) in _TIME_COLUMNS]
    rows = [row for row in rows[header_indices[0] + 1 if header_indices else 0 :] if any(row.fields)]
    for row in [] if header_indices else rows:
        if re.fullmatch(r"\d+,\d+", row.fields[0]):
            raise row.create_error(f"{row.fields[0]}: one time or two? Write a decimal point, or add the header time_s")
    return [Stimulus(row.parse_numbers(1).item()) for row in rows]
