"""Selects the recipe for `pupilmark train`, so that stored runs remain usable when a built-in recipe changes."""

from pathlib import Path

from msgspec.structs import replace

from pupilmark.geometry.schema import LandmarkSchema
from pupilmark.log import log
from pupilmark_train.recipe import Recipe, list_built_in_recipes, load_recipe, resolve_recipe_path
from pupilmark_train.weights import load_tensors, load_weights

_FINE_TUNE = "fine-tune"


def select_recipe(
    name_or_path: str, init: Path | None, checkpoint_path: Path | None, landmarks: str | None = None
) -> Recipe:
    """Return the recipe to train.

    Its schema is `landmarks`, or else the recipe's own, or else that of `init`. A schema with no mean shape takes the
    one that `checkpoint_path` or `init` has for the same points. A TOML file is otherwise used unchanged.

    A built-in recipe is replaced by the recipe in `checkpoint_path` if that has the same name. Otherwise it takes the
    architecture of `init` if both recipes have the same name, or if either is `fine-tune`.
    """
    resumed = load_tensors(checkpoint_path)[1].recipe if checkpoint_path and checkpoint_path.is_file() else None
    initial = load_weights(init).header.recipe if init else None
    recipe = load_recipe(name_or_path, landmarks, initial.schema if initial and initial.landmarks else None)
    for stored in filter(None, (resumed, initial)):
        if not recipe.schema.spec.mean_shape and _has_same_points(recipe.schema, stored.schema):
            recipe = recipe.with_schema(stored.schema)
    if resolve_recipe_path(name_or_path) not in list_built_in_recipes().values():
        return recipe
    if resumed and resumed.name == recipe.name and resumed.schema is recipe.schema:
        return resumed
    if (
        initial
        and initial.task == recipe.task
        and (initial.name == recipe.name or _FINE_TUNE in (initial.name, recipe.name))
    ):
        spatial = initial.spatial and (initial.spatial if initial.schema is recipe.schema else recipe.spatial)
        if (initial.detector, spatial) != (recipe.detector, recipe.spatial):
            log.info(f"using the architecture of {init}")
            return replace(recipe, detector=initial.detector, spatial=spatial)
    return recipe


def _has_same_points(schema: LandmarkSchema, other: LandmarkSchema) -> bool:
    """Whether the schemas differ at most in their names and mean shapes."""
    return all(getattr(schema, key) == getattr(other, key) for key in ("names", "mirror_indices", "role_indices"))
