"""The one rule for arguments that take a built-in name or a path: models, weights and recipes."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

from pupilmark.log import log


def resolve_name_or_path(
    name_or_path: str | os.PathLike[str], built_in_paths: Mapping[str, Path], is_loadable: Callable[[Path], bool]
) -> Path:
    """Return the path to load. The caller reports a result that does not exist.

    A local path takes precedence over a built-in of the same name, with a warning, if `is_loadable` accepts
    it. An unrelated file or directory of that name does not shadow the built-in.

    Args:
        name_or_path: the user's argument.
        built_in_paths: the path of each built-in, by lowercase name. Names match in any letter case.
        is_loadable: whether a path is of the expected type, such as `Path.is_file` for a recipe.
    """
    local_path, built_in_path = Path(name_or_path), built_in_paths.get(os.fspath(name_or_path).lower())
    if built_in_path is None:
        return local_path
    if not is_loadable(local_path):
        return built_in_path
    if not local_path.samefile(built_in_path):
        log.warning(f"using ./{local_path}, which shadows the built-in of that name; pass {built_in_path} for that one")
    return local_path
