"""Progress bars for `pupilmark run`. tqdm is slow to import, so this module is imported only on a terminal."""

from collections.abc import Sequence

from tqdm import tqdm

from pupilmark.outputs.base import Output
from pupilmark.outputs.frame_result import FrameResult
from pupilmark.sources.base import Source

_LIVE_FORMAT = "{desc}: {n} frames, {rate_noinv_fmt}{postfix}"


class ProgressOutput(Output):
    """Shows one bar that counts the files, and one for each video or camera that is being read."""

    def __init__(self, sources: Sequence[Source]) -> None:
        has_several_files = len(sources) > 1 and not sources[0].is_live
        self._file_bar = tqdm(
            total=len(sources), unit=" files", leave=False, smoothing=0, disable=not has_several_files
        )
        self._frame_bars: dict[Source, tqdm] = {}

    def write(self, source: Source, result: FrameResult) -> None:
        if source.is_still:
            return
        if source not in self._frame_bars:
            self._frame_bars[source] = tqdm(
                desc=source.name[-40:],
                total=source.expected_frame_count,
                unit=" frames",
                leave=False,
                bar_format=_LIVE_FORMAT if source.is_live else None,
            )
        if source.is_live:
            self._frame_bars[source].set_postfix_str(f"{source.dropped_frame_count} dropped", refresh=False)
        self._frame_bars[source].update()

    def end_source(self, source: Source) -> None:
        if source in self._frame_bars:
            self._frame_bars.pop(source).close()
        self._file_bar.update()

    def show_totals(self, source_count: int, frame_count: int) -> None:
        """Show how many sources and frames the worker processes have finished."""
        self._file_bar.miniters = 0  # otherwise tqdm redraws only when source_count changes
        self._file_bar.set_postfix_str(f"{frame_count} frames", refresh=False)
        self._file_bar.update(source_count - self._file_bar.n)

    def close(self) -> None:
        for bar in (*self._frame_bars.values(), self._file_bar):
            bar.close()
