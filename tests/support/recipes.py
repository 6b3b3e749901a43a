"""Recipes that train in seconds."""

from msgspec.structs import replace

from pupilmark_train.recipe import EyeSpec, load_recipe

TINY_RECIPE = """
name = "tiny"
task = "landmarks"
[detector]
input_size = 64
pyramid_scales = 3
shared_blocks = [{ channels = 16, stride = 4 }, { channels = 16, stride = 2 }]
levels = [{ channels = 16, down_blocks = 1, up_blocks = 1 }, { channels = 16, down_blocks = 1, up_blocks = 0 }]
[spatial]
radius = 0.1
global_landmarks = ["nose_tip", "mouth_left"]
max_order = 2
[training]
steps = 160
batch_size = 8
learning_rate = 1e-2
weight_decay = 0
"""


def shorten_recipe(name, steps=3):
    recipe = load_recipe(name).with_training(steps=steps, epochs=None, batch_size=2)
    if recipe.spatial and name == "paper":
        recipe = replace(recipe, spatial=replace(recipe.spatial, max_order=1))
    return replace(recipe, eye=EyeSpec(rendered=20, edits=2)) if recipe.eye else recipe
