"""Reads the README and the pages in docs/."""

import re

from support.paths import ROOT

PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def get_page_text(file_name):
    return PAGES[ROOT / "docs" / file_name]


def list_code_blocks(text, language=r"\w*"):
    """Return the content of each fenced code block whose language matches the regular expression `language`."""
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return [code for block_language, code in blocks if re.fullmatch(language, block_language)]


def list_command_lines(code):
    """Return each `pupilmark COMMAND ...` line in a code block, without its launcher or its comment."""
    code = re.sub(r"\\\n|\n(?= +\[)", " ", code)  # continuation lines
    lines = re.findall(r"(?:^|-m )(pupilmark [a-z].*)", code, re.MULTILINE)
    return [line.partition(" #")[0].strip() for line in lines]
