"""Find the images that a label file names, and never another directory's image of the same name.

A file's names are resolved together, by the first of these rules that finds any of them. The rest are then absent.

1. From the label file's directory.
2. Names that include a directory: from a directory above the label file.
3. In a subdirectory named after the label file or the row's subset, as CVAT's `images/Train/`.
4. In subdirectories named for images, such as `images/` or `jpg/`.
5. In any other subdirectories, unless they are named after another label file, or contain one.

Rules 3 to 5 then repeat one directory up, from a directory without images that is named like `annotations/`, or
that lies beside one named like `images/`.
A path from another machine is matched by its longest suffix that includes its last directory, by rules 1 to 4.
"""

import os
import posixpath
import re
import unicodedata
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pupilmark.errors import PupilmarkError

_IMAGE_DIRECTORY = re.compile(r"(?<![a-z])(image|img|jpe?g|png|photo|picture|frame)")
_LABEL_DIRECTORY = re.compile(
    r"(?<![a-z])((annotation|annot|anno|label|landmark|keypoint|list)s?|anns|meta|metadata|splits|csv|json|xml)(?![a-z])"
)
_PATH_ANCHOR = re.compile(r"/|[a-z]:|\.\./")


class ImageReference(NamedTuple):
    name: str
    subset: str = ""
    is_foreign: bool = False
    """True if `name` is relative to an unknown working directory."""


_Matches = dict[str, list[str]]
"""For each name that was found, the keys of its candidates."""


def _normalize(path: str) -> str:
    return unicodedata.normalize("NFC", path.replace("\\", "/")).lower()


def _create_path_key(path: Path | str) -> str:
    """The absolute, normalized path, which is "" for the file system's root."""
    return _normalize(os.path.abspath(path)).rstrip("/")  # noqa: PTH100 (must not resolve symbolic links)


def _strip_suffix(key: str) -> str:
    return posixpath.splitext(key)[0]


def _get_subset_names(label_file: Path) -> list[str]:
    """The directory names that belong to a label file, the most specific first."""
    stem = _normalize(label_file.stem)
    names = [stem, stem.removeprefix("person_keypoints_"), *reversed(re.split(r"[\s._-]+", stem))]
    return [name for name in dict.fromkeys([*names, _create_path_key(label_file).split("/")[-2]]) if name]


def _slice_by_prefix(sorted_keys: list[str], prefix: str) -> list[str]:
    """Return the keys that start with `prefix`, which ends in "/". In ASCII, "0" follows "/"."""
    return sorted_keys[bisect_left(sorted_keys, prefix) : bisect_left(sorted_keys, prefix[:-1] + "0")]


class ImageIndex:
    """The images below `root`, by key: the absolute path in lower case and without its suffix."""

    def __init__(self, root: Path, images: Iterable[Path], label_files: Iterable[Path]) -> None:
        self._root = _create_path_key(root)
        self._images: dict[str, list[Path]] = defaultdict(list)
        for image in images:
            self._images[_strip_suffix(_create_path_key(image))].append(image)
        self._sorted_keys = sorted(self._images)
        self._reversed_keys: dict[str, list[str]] = {}
        self._subset_names: dict[str, set[str]] = defaultdict(set)
        for path in label_files:
            self._subset_names[path.suffix.lower()].update(_get_subset_names(path))

    def find_image_beside(self, label_file: Path) -> Path:
        """Find the one image with the stem and the directory of `label_file`."""
        images = self._images.get(_strip_suffix(_create_path_key(label_file)), [])
        images = [image for image in images if image.parent == label_file.parent]
        if len(images) != 1:
            raise PupilmarkError(f"{label_file}: {len(images)} images of the same name beside it; expected exactly one")
        return images[0]

    def find_images(self, label_file: Path, references: Sequence[ImageReference]) -> list[Path | None]:
        """Find each reference's image, whatever its letter case, slashes or suffix; None where it is absent."""
        names = [_strip_suffix(posixpath.normpath(_normalize(reference.name))) for reference in references]
        group_keys = [
            (_normalize(reference.subset), reference.is_foreign or bool(_PATH_ANCHOR.match(name)))
            for reference, name in zip(references, names, strict=True)
        ]
        groups: dict[tuple[str, bool], set[str]] = defaultdict(set)
        for group_key, name in zip(group_keys, names, strict=True):
            groups[group_key].add(name)
        row_subsets = {subset for subset, _ in groups}
        matches = {}
        for (subset, is_foreign), group in groups.items():
            subsets = [subset] * bool(subset) + _get_subset_names(label_file)
            search = _ImageResolver(self, label_file, subsets, row_subsets)
            matches[subset, is_foreign] = search.match_foreign(group) if is_foreign else search.match(group)
        return [
            self._select_image(label_file, reference.name, matches[group_key].get(name, []))
            for reference, group_key, name in zip(references, group_keys, names, strict=True)
        ]

    def _select_image(self, label_file: Path, name: str, keys: list[str]) -> Path | None:
        images = [image for key in keys for image in self._images[key]]
        if len(keys) == 1 and len(images) > 1:  # they differ in suffix or in letter case
            name = posixpath.normpath(name.replace("\\", "/"))
            images = [image for image in images if image.suffix.lower() == Path(name).suffix.lower()] or images
            images = [image for image in images if image.as_posix().endswith(name)] or images
        if len(images) > 1:
            raise PupilmarkError(
                f"{label_file}: {name} could be {images[0]} or {images[1]}; give its path relative to the label file"
            )
        return images[0] if images else None

    def contains_key(self, key: str) -> bool:
        return key in self._images

    def is_below_root(self, key: str) -> bool:
        return key.startswith(f"{self._root}/")

    def is_subset_name(self, directory_name: str, label_suffix: str) -> bool:
        return directory_name in self._subset_names[label_suffix]

    def get_reversed_keys(self, directory: str) -> list[str]:
        """Return the keys below `directory`, each reversed and then sorted, for a binary search by suffix."""
        if directory not in self._reversed_keys:
            keys = _slice_by_prefix(self._sorted_keys, f"{directory}/")
            self._reversed_keys[directory] = sorted(key[::-1] for key in keys)
        return self._reversed_keys[directory]


class _ImageResolver:
    """Applies the rules in the module docstring to one label file and subset."""

    def __init__(self, index: ImageIndex, label_file: Path, subsets: list[str], row_subsets: set[str]) -> None:
        self._index, self._subsets, self._row_subsets = index, subsets, row_subsets
        self._directory, self._suffix = _create_path_key(label_file.parent), label_file.suffix.lower()

    def match(self, names: set[str], *, allow_any_directory: bool = True) -> _Matches:
        directory, qualified_names = self._directory, {name for name in names if "/" in name}
        matches = self._match_exact(directory, names)
        while directory and not matches:
            directory = directory.rpartition("/")[0]
            matches = self._match_exact(directory, qualified_names)
        return matches or next(filter(None, self._search_subdirectories(names, allow_any_directory)), {})

    def match_foreign(self, names: set[str]) -> _Matches:
        matches = self._match_exact(self._directory, names)
        pending = {name: name.split("/") for name in names - set(matches) if not self._is_local(name)}
        for start in range(max(map(len, pending.values()), default=0)):
            path_suffixes = {name: "/".join(parts[start:]) for name, parts in pending.items()}
            found = self.match(
                {path_suffix for path_suffix in path_suffixes.values() if not _PATH_ANCHOR.match(path_suffix)},
                allow_any_directory=False,
            )
            matches |= {name: found[path_suffix] for name, path_suffix in path_suffixes.items() if path_suffix in found}
            # Once a directory of the other machine is located, a shorter suffix could only match another directory.
            found_prefixes = {
                "/".join(pending[name][:start]) for name, path_suffix in path_suffixes.items() if path_suffix in found
            }
            pending = {
                name: parts
                for name, parts in pending.items()
                if "/".join(parts[:start]) not in found_prefixes
                and (len(parts) > start + 2 or _PATH_ANCHOR.fullmatch(f"{parts[start]}/") or parts[start].endswith(":"))
            }
        return matches

    def _is_local(self, name: str) -> bool:
        return name.startswith(("/", "../")) and self._index.is_below_root(self._join(self._directory, name))

    @staticmethod
    def _join(directory: str, name: str) -> str:
        return posixpath.normpath(posixpath.join(f"{directory}/", name)) if name[:1] in "/." else f"{directory}/{name}"

    def _match_exact(self, directory: str, names: set[str]) -> _Matches:
        return {name: [key] for name in names if self._index.contains_key(key := self._join(directory, name))}

    def _search_subdirectories(self, names: set[str], allow_any_directory: bool) -> Iterator[_Matches]:
        """Yield the result of rules 3, 4 and 5, for each directory from the label file's upward."""
        scope, is_unrestricted = self._directory, True
        while True:
            for subset in self._subsets:
                yield self._match_path_suffixes(scope, names, f"/{subset}/", is_unrestricted, allow_any_directory=False)
            yield self._match_path_suffixes(scope, names, "/", is_unrestricted, allow_any_directory=False)
            if allow_any_directory:
                yield self._match_path_suffixes(scope, names, "/", is_unrestricted, allow_any_directory=True)
            parent, _, name = scope.rpartition("/")
            is_unrestricted = bool(_LABEL_DIRECTORY.search(name))
            if not self._index.is_below_root(scope) or self._index.get_reversed_keys(scope):
                return
            if _IMAGE_DIRECTORY.search(name) and not is_unrestricted:  # its own images are absent
                return
            scope = parent

    def _match_path_suffixes(
        self, scope: str, names: set[str], prefix: str, is_unrestricted: bool, allow_any_directory: bool
    ) -> _Matches:
        """Match `prefix` + name at any depth below `scope`. Unless `is_unrestricted`, only in image directories."""
        reversed_keys, matches = self._index.get_reversed_keys(scope), defaultdict(list)
        for name in names:
            for reversed_key in _slice_by_prefix(reversed_keys, (prefix + name)[::-1]):
                key = reversed_key[::-1]
                intermediate_directories = key[len(scope) : -len(prefix + name)].split("/")[1:]
                others = [part for part in intermediate_directories if not _IMAGE_DIRECTORY.search(part)]
                is_reachable = is_unrestricted or (
                    bool(_IMAGE_DIRECTORY.search(intermediate_directories[0]))
                    if intermediate_directories
                    else prefix != "/"
                )
                if is_reachable and (
                    not others or (allow_any_directory and not any(map(self._belongs_to_other_subset, others)))
                ):
                    matches[name].append(key)
        return matches

    def _belongs_to_other_subset(self, directory_name: str) -> bool:
        is_subset = directory_name in self._row_subsets or self._index.is_subset_name(directory_name, self._suffix)
        return is_subset and directory_name not in self._subsets
