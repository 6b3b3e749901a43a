"""Decoding of users' text files."""

import codecs

import numpy as np
import pytest

from pupilmark import PupilmarkError
from pupilmark_dataset.readers.delimited_text import open_table, read_table_with_header, read_text

ENCODERS = {
    "utf-8": lambda text: text.encode(),
    "utf-8 with a byte-order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16 little-endian": lambda text: codecs.BOM_UTF16_LE + text.encode("utf-16-le"),
    "utf-16 big-endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "windows-1252": lambda text: text.encode("cp1252"),
}
NON_ASCII_CHARACTERS = bytes(range(128, 256)).decode("cp1252", errors="ignore")


@pytest.mark.parametrize("encoding", ENCODERS)
def test_every_windows_1252_character_is_decoded(tmp_path, encoding):
    path = tmp_path / "a.csv"
    for character in NON_ASCII_CHARACTERS:
        path.write_bytes(ENCODERS[encoding](f"image,note\r\na{character}.jpg,1\r\n"))
        assert read_text(path) == f"image,note\na{character}.jpg,1\n"


@pytest.mark.parametrize("encoding", ENCODERS)
def test_a_non_ascii_character_is_decoded_at_any_offset(tmp_path, encoding):
    path = tmp_path / "a.csv"
    for offset in [99_999, *np.random.default_rng(0).integers(500_000, size=3)]:
        text = ("a.jpg,1.5\n" * 50_000)[:offset] + "²\n"
        path.write_bytes(ENCODERS[encoding](text))
        assert read_text(path) == text


def test_binary_data_is_an_error_that_names_the_encodings(tmp_path):
    (tmp_path / "a.csv").write_bytes(bytes(range(256)))
    with pytest.raises(PupilmarkError, match=r"a\.csv: cannot be read as text.*UTF-8, UTF-16 or Windows-1252"):
        read_text(tmp_path / "a.csv")


def test_line_numbers_count_titles_blank_lines_and_quoted_line_breaks(tmp_path):
    (tmp_path / "a.csv").write_text('Title\nimage;note\n\na;"two\nlines"\nb;\n')
    header, rows = read_table_with_header(tmp_path / "a.csv", "image".__eq__)
    assert (header.line_number, rows[-1].line_number) == (2, 6)


def test_open_table_parses_rows_lazily(tmp_path):
    (tmp_path / "a.csv").write_text("image,note\na,1\nb,2,extra\n")
    with open_table(tmp_path / "a.csv", "image".__eq__) as (_, rows):
        assert next(rows).fields == ["a", "1"]
        with pytest.raises(PupilmarkError, match="line 3: 3 values under 2 columns"):
            next(rows)
