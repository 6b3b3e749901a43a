"""Self-contained HTML reports of tables and images."""

import base64
import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2
from matplotlib.figure import Figure
from PIL import Image

from pupilmark.arrays import Pixels
from pupilmark.utils.atomic_write import write_atomically
from pupilmark.utils.tables import Table


class EmbeddedImage(NamedTuple):
    title: str
    data_url: str

    @classmethod
    def from_content(cls, title: str, content: Figure | Pixels) -> "EmbeddedImage":
        encoded, image_format = io.BytesIO(), "png" if isinstance(content, Figure) else "jpeg"
        if isinstance(content, Figure):
            content.savefig(encoded, format=image_format)
        else:
            Image.fromarray(content).save(encoded, image_format, quality=85)
        return cls(title, f"data:image/{image_format};base64,{base64.b64encode(encoded.getvalue()).decode()}")


class Gallery(NamedTuple):
    title: str
    images: Sequence[EmbeddedImage]


PageBlock = Table | EmbeddedImage | Gallery


def write_page(path: Path, title: str, blocks: Iterable[PageBlock]) -> None:
    """Write `blocks` in order to the HTML file `path`, with all text escaped and all images embedded."""
    templates = jinja2.Environment(loader=jinja2.PackageLoader("pupilmark_bench"), autoescape=True)
    page = templates.get_template("page.html").render(title=title, blocks=blocks)
    write_atomically(path, page.encode(errors="backslashreplace"))
