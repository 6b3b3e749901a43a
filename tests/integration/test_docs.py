"""Static checks of the documentation. test_doc_examples.py runs its examples."""

import dataclasses
import inspect
import json
import re
from importlib.util import find_spec

import click
import msgspec
import pytest

import pupilmark
from pupilmark.cli.app import main
from pupilmark.geometry.schema import SchemaSpec
from pupilmark_train.recipe import Recipe
from support.manual import PAGES, get_page_text, list_code_blocks, list_command_lines
from support.paths import ROOT

ALL_TEXT = "\n".join(PAGES.values())
OPTION_PATTERN = r"(?<![\w-])--[a-z][a-z-]+"


def list_options(command):
    parameters = command.get_params(click.Context(command))
    return {name for parameter in parameters for name in parameter.opts + parameter.secondary_opts}


@pytest.fixture(scope="module")
def options_by_command():
    context = click.Context(main)
    return {name: list_options(main.get_command(context, name)) for name in main.list_commands(context)}


def test_command_lines_use_only_their_commands_options(options_by_command):
    lines = [line for code in list_code_blocks(ALL_TEXT) for line in list_command_lines(code)]
    lines += re.findall(r"`(pupilmark [a-z][^`]*)`", ALL_TEXT)
    assert lines
    assert [line for line in lines if set(re.findall(OPTION_PATTERN, line)) - options_by_command[line.split()[1]]] == []


def test_options_in_prose_exist(options_by_command):
    third_party_options = {"--system-site-packages", "--now", "--standalone", "--nproc-per-node"}
    assert set(re.findall(OPTION_PATTERN, ALL_TEXT)).difference(*options_by_command.values()) <= third_party_options


def test_make_targets_exist():
    targets = re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"(?:`|^)make ([a-z-]+)", ALL_TEXT, re.MULTILINE)) <= set(targets)


def test_python_m_modules_exist():
    modules = re.findall(r"-m (pupilmark[\w.]*\w)", ALL_TEXT + (ROOT / "Makefile").read_text())
    assert modules
    assert [module for module in modules if not find_spec(module)] == []


def test_repository_paths_exist():
    paths = re.findall(r"`((?:\w+/pupilmark\w*|tests)/[\w./]*)`", ALL_TEXT) + re.findall(r'src="([^"]+)"', ALL_TEXT)
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]+))?\)", page.read_text()):
        path = (page.parent / target).resolve() if target else page.resolve()
        assert path.is_file(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_readme_links_every_page():
    readme = PAGES[ROOT / "README.md"]
    assert [page.name for page in PAGES if page.parent != ROOT and f"(docs/{page.name})" not in readme] == []


def read_tables(file_name, first_header):
    """Return {heading: {first cell: second cell}} for the tables whose first column is `first_header`."""
    tables = {}
    for section in get_page_text(file_name).replace("`", "").split("\n## ")[1:]:
        if match := re.search(rf"^\| {first_header} \|.*\n\|-.*\n((?:\|.*\n)+)", section, re.MULTILINE):
            tables[section.partition("\n")[0]] = dict(re.findall(r"^\| (.+?) \| (.+?) \|", match[1], re.MULTILINE))
    return tables


def format_call(name, function):
    """Return `name(parameter, parameter=default)`, without `self` or annotations."""
    parameters = [
        parameter for parameter in inspect.signature(function).parameters.values() if parameter.name != "self"
    ]
    return f"{name}({', '.join(str(parameter.replace(annotation=parameter.empty)) for parameter in parameters)})"


def test_api_reference_lists_every_export():
    exports = {name: getattr(pupilmark, name) for name in pupilmark.__all__}
    expected = {format_call(name, value) if inspect.isfunction(value) else name for name, value in exports.items()}
    (table,) = read_tables("python-api.md", "Name").values()
    assert {*table, *re.findall(r"^## `(\w+)`", get_page_text("python-api.md"), re.MULTILINE)} == expected


def test_api_reference_lists_every_landmarker_parameter():
    parameters = inspect.signature(pupilmark.Landmarker).parameters
    expected = {name: repr(parameter.default).replace("'", '"') for name, parameter in parameters.items()}
    assert read_tables("python-api.md", "Parameter")["Landmarker"] == expected


def test_api_reference_lists_every_landmarker_method():
    methods = inspect.getmembers(pupilmark.Landmarker, inspect.isfunction)
    expected = {format_call(name, method) for name, method in methods if not name.startswith("_")}
    assert set(read_tables("python-api.md", "Method")["Landmarker"]) == expected


def test_api_reference_lists_every_face_attribute():
    fields = {field.name for field in dataclasses.fields(pupilmark.Face)}
    properties = {name for name, value in vars(pupilmark.Face).items() if isinstance(value, property)}
    assert set(read_tables("python-api.md", "Attribute")["Face"]) == (fields | properties) - {"schema"}  # internal


def find_nested_struct(type_info):
    """Return the struct type inside an optional or a tuple; None if there is none."""
    if isinstance(type_info, msgspec.inspect.UnionType):
        return next(filter(None, map(find_nested_struct, type_info.types)), None)
    if isinstance(type_info, msgspec.inspect.VarTupleType):
        return find_nested_struct(type_info.item_type)
    return type_info if isinstance(type_info, msgspec.inspect.StructType) else None


def format_default(field):
    if field.required:
        return "Required"
    default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
    return "Unset" if default in (None, msgspec.NODEFAULT) else json.dumps(default)


def get_key_defaults(struct, prefix=""):
    """Return the formatted default of each TOML key in `struct`, with nested keys as `outer.inner`."""
    defaults = {}
    for field in struct.fields:
        defaults[prefix + field.encode_name] = format_default(field)
        if nested := find_nested_struct(field.type):
            defaults |= get_key_defaults(nested, f"{prefix}{field.encode_name}.")
    return defaults


def test_recipe_reference_lists_every_key_with_its_default():
    expected = {"Top-level keys": {}}
    for field in msgspec.inspect.type_info(Recipe).fields:
        if (section := find_nested_struct(field.type)) and section.cls is not SchemaSpec:
            expected[f"[{field.encode_name}]"] = get_key_defaults(section)
        else:
            expected["Top-level keys"][field.encode_name] = format_default(field)
    assert read_tables("recipes.md", "Key") == expected


def test_schema_reference_lists_every_key():
    assert set(read_tables("data.md", "Key")["Landmark schemas"]) == set(SchemaSpec.__struct_fields__)
