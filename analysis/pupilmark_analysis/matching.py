"""Match stimuli with recordings, and name each recording's participant."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np

from pupilmark.errors import PupilmarkError
from pupilmark.log import log
from pupilmark_analysis.records import Recording
from pupilmark_analysis.stimuli import Stimulus

_MIN_UNIX_TIME_S = 1e9


def match_stimuli(
    recordings: Sequence[Recording], stimuli: Sequence[Stimulus]
) -> tuple[dict[Recording, list[Stimulus]], list[Stimulus]]:
    """Return each recording's stimuli, sorted and on its clock, and the stimuli whose source is no recording.

    Raises PupilmarkError if a source is ambiguous, if nothing matches, or if Unix times cannot be converted.
    """
    groups: dict[tuple[str, str, Path | None], list[Stimulus]] = {}
    for stimulus in stimuli:
        groups.setdefault((stimulus.source, stimulus.participant, stimulus.bids_path), []).append(stimulus)
    bids_paths = {path for source, _, path in groups if path and not source}
    bids_path_by_recording = {
        recording: _select_bids_path(recording, bids_paths, len(recordings)) for recording in recordings
    }
    matched: dict[Recording, list[Stimulus]] = {recording: [] for recording in recordings}
    unmatched = []
    for (source, participant, bids_path), group in groups.items():
        if source:
            targets = _find_by_name(recordings, source)
        elif bids_path:
            targets = [recording for recording in recordings if bids_path_by_recording[recording] == bids_path]
        elif participant and len({stimulus.participant for stimulus in stimuli}) * len(recordings) > 1:
            targets = _find_by_name(recordings, participant)
        else:
            targets = list(recordings)
        unmatched += [] if targets or (bids_path and not source) else group
        for recording in targets:
            matched[recording] += _convert_unix_times(recording, _select_live_stimuli(recording, targets, group))
    if stimuli and not any(matched.values()):
        name = stimuli[0].source or stimuli[0].bids_path or stimuli[0].participant
        raise PupilmarkError(
            f"no stimulus belongs to a recording: the first is for {name}, and the first recording is "
            f"{recordings[0].source} in {recordings[0].path}; use either name in a column called source"
        )
    if unmatched:
        name = unmatched[0].source or unmatched[0].participant
        log.warning(f"{len(unmatched)} stimuli have no recording, the first for {name}")
    if stimuli and (without_stimuli := [recording for recording in recordings if not matched[recording]]):
        log.warning(f"{len(without_stimuli)} recordings have no stimulus, the first {without_stimuli[0].source}")
    for group in matched.values():
        group.sort(key=lambda stimulus: math.inf if math.isnan(stimulus.time_s) else stimulus.time_s)
    return matched, unmatched


def _normalize_path(name: str | Path) -> PurePosixPath:
    return PurePosixPath(str(name).replace("\\", "/").lower())


def _find_by_name(recordings: Sequence[Recording], name: str) -> list[Recording]:
    """Return the recording, if any, whose source or records file is `name`, or else ends in it or has it as stem."""
    path = _normalize_path(name)

    def compute_similarity(other_name: str | Path) -> int:
        other = _normalize_path(other_name)
        common_count = min(len(path.parts), len(other.parts))
        if not common_count or not other.name:
            return 0
        ends_alike = path.parts[-common_count:] == other.parts[-common_count:]
        has_stem = other.with_suffix("").parts[-len(path.parts) :] == path.parts
        return 4 if str(other_name) == name else 3 if other == path else 2 if ends_alike else int(has_stem)

    scores = [max(compute_similarity(recording.source), compute_similarity(recording.path)) for recording in recordings]
    best = [recording for recording, score in zip(recordings, scores, strict=True) if score == max(*scores, 1)]
    if len(best) > 1:
        raise PupilmarkError(
            f"the stimulus source {name} matches both {best[0].source} in {best[0].path} and {best[1].source} in "
            f"{best[1].path}; give the source's full path, or the path of its records"
        )
    return best


def _parse_bids_entities(name: str | Path) -> dict[str, str]:
    """Return the key-value pairs of a file name such as sub-01_task-plr_events.tsv."""
    stem = PurePosixPath(name).name.partition(".")[0]
    return dict(re.findall(r"(?:^|_)([a-z]+)-([a-zA-Z0-9+]+)(?=_|$)", stem))


def _get_recording_entities(recording: Recording) -> dict[str, str]:
    return _parse_bids_entities(recording.path) | _parse_bids_entities(recording.source)


def _select_bids_path(recording: Recording, paths: set[Path], recording_count: int) -> Path | None:
    """Return the most specific events file whose entities the recording has, by the BIDS inheritance principle."""
    entities = _get_recording_entities(recording)
    if len(paths) == 1 and not {"sub", "task"} & entities.keys():  # the recording does not have a BIDS name
        (path,) = paths
        return path if recording_count == 1 or "sub" not in _parse_bids_entities(path) else None
    applicable = [path for path in sorted(paths) if _parse_bids_entities(path).items() <= entities.items()]
    return max(applicable, key=lambda path: len(_parse_bids_entities(path)), default=None)


def _select_live_stimuli(recording: Recording, targets: list[Recording], stimuli: list[Stimulus]) -> list[Stimulus]:
    """Drop the Unix times that are during another of `targets` and not during `recording`."""
    unix_times = np.array([stimulus.time_s for stimulus in stimuli])

    def is_during(target: Recording) -> np.ndarray:
        first, last = np.array(target.frames["captured_at"].gather([0, -1]).to_list(), float)
        return (first <= unix_times) & (unix_times <= last)

    if not (unix_times >= _MIN_UNIX_TIME_S).any():
        return stimuli
    is_kept = is_during(recording) | ~np.any([is_during(target) for target in targets], axis=0)
    return [stimulus for stimulus, keep in zip(stimuli, is_kept, strict=True) if keep]


def _convert_unix_times(recording: Recording, stimuli: list[Stimulus]) -> list[Stimulus]:
    if not any(stimulus.time_s >= _MIN_UNIX_TIME_S for stimulus in stimuli):
        return stimuli
    captured_at, times = (recording.frames[name].to_numpy() for name in ("captured_at", "time_s"))
    if np.isnan(captured_at).any():
        raise PupilmarkError(f"{recording.source} is not live, so it has no Unix times; give seconds from its start")
    if (np.diff(captured_at) == 0).sum() > (np.diff(times) == 0).sum() + len(times) / 2:
        raise PupilmarkError(
            f"{recording.path}: captured_at is rounded, as by a spreadsheet, so Unix times cannot be located; "
            "use the records as `pupilmark run` wrote them"
        )

    def convert_time(time_s: float) -> float:
        # Latency only delays a frame's arrival, so the minimum nearby delay is the best estimate of the clock offset.
        index = min(int(np.searchsorted(captured_at, time_s)), len(times) - 1)
        window = slice(max(index - 30, 0), index + 30)
        return time_s - float((captured_at[window] - times[window]).min()) if time_s >= _MIN_UNIX_TIME_S else time_s

    return [replace(stimulus, time_s=convert_time(stimulus.time_s)) for stimulus in stimuli]


def name_participants(stimuli_by_recording: dict[Recording, list[Stimulus]]) -> dict[Recording, str]:
    """Return the participant of the stimuli, or else the BIDS subject, or else the shortest name that is unique."""
    all_names = {
        recording: [
            "" if recording.frames["captured_at"][0] else PurePosixPath(recording.source).stem,
            recording.path.stem,
            recording.source,
            str(recording.path),
            f"{recording.path}: {recording.source}",
        ]
        for recording in stimuli_by_recording
    }
    counts = Counter(item for names in all_names.values() for item in enumerate(names))
    participants = {}
    for recording, stimuli in stimuli_by_recording.items():
        given = list(dict.fromkeys(stimulus.participant for stimulus in stimuli if stimulus.participant))
        if len(given) > 1:
            raise PupilmarkError(
                f"{recording.source}: has stimuli of both {given[0]} and {given[1]}; expected one participant"
            )
        subject = _get_recording_entities(recording).get("sub")
        unique_names = [name for index, name in enumerate(all_names[recording]) if name and counts[index, name] == 1]
        participants[recording] = given[0] if given else f"sub-{subject}" if subject else unique_names[0]
    return participants
