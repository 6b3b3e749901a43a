"""Group numbered file names into sequences."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from statistics import median_low
from typing import NamedTuple

from pupilmark.imaging.file_types import split_numbers

_NumbersByPath = dict[Path, list[int]]


class NumberedFiles(NamedTuple):
    pattern: Path
    """The name with `*` for the part that varies."""
    paths: list[Path]
    indices: list[int]
    """Frame indices from 0. A missing number leaves a gap, so that the later frames keep their times."""


def find_sequences(paths: Iterable[Path]) -> Iterator[NumberedFiles]:
    """Yield each set of two or more files of one directory whose names differ only in their numbers."""
    groups: dict[tuple[object, ...], _NumbersByPath] = defaultdict(dict)
    for path in paths:
        parts = split_numbers(path.stem)
        groups[path.parent, path.suffix.lower(), tuple(parts[::2])][path] = list(map(int, parts[1::2]))
    for group in groups.values():
        if len(group) > 1 and any(group.values()):
            yield from _split_group(dict(sorted(group.items(), key=lambda item: item[1])))


def _split_group(group: _NumbersByPath) -> Iterator[NumberedFiles]:
    """Distinguish `trial1_001`, `trial2_001` (two sequences) from `001_1699`, `002_1732` (one, with timestamps)."""
    columns = list(zip(*group.values(), strict=True))
    counter_column = max(range(len(columns)), key=lambda column: (len(set(columns[column])), column))
    subgroups: dict[tuple[int, ...], _NumbersByPath] = defaultdict(dict)
    for path, numbers in group.items():
        subgroups[(*numbers[:counter_column], *numbers[counter_column + 1 :])][path] = numbers
    first_numbers = {next(iter(subgroup.values()))[counter_column] for subgroup in subgroups.values()}
    counter_restarts = len(first_numbers) == 1 or first_numbers == {0, 1}
    for sequence in subgroups.values() if counter_restarts else [group]:
        frame_numbers = [numbers[counter_column] for numbers in sequence.values()]
        steps = [after - before for before, after in pairwise(frame_numbers)]
        if steps:
            is_frame_counter = min(steps) == median_low(steps) == 1
            indices = (
                [frame_number - frame_numbers[0] for frame_number in frame_numbers]
                if is_frame_counter
                else list(range(len(frame_numbers)))
            )
            yield NumberedFiles(_create_pattern(list(sequence)), list(sequence), indices)


def _create_pattern(paths: list[Path]) -> Path:
    columns = zip(*(re.split(r"([0-9]+)", path.stem) for path in paths), strict=True)
    stem = "".join(column[0] if len(set(column)) == 1 else "*" for column in columns)
    return paths[0].with_name(stem + paths[0].suffix)
