"""A GIF or an MP4, encoded by FFmpeg as the frames come, so that none are kept in memory."""

import contextlib
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any, Self

from canter.core.errors import SettingError, StorageError, UsageError
from canter.core.files import replacing

INSTALL = "Install the extra `video`, or: pip install imageio-ffmpeg pygame-ce"
_FASTEST_GIF = 50  # frames a second; browsers slow a faster one down to 10


def check_film(path: Path) -> None:
    """Raise now what would otherwise stop the film later."""
    if path.suffix.lower() not in (".gif", ".mp4") or path.is_dir():
        raise SettingError(f"--out must be a file that ends in .gif or .mp4, not {path}.")
    _ffmpeg()


def _ffmpeg() -> str:
    try:
        import imageio_ffmpeg

        return imageio_ffmpeg.get_ffmpeg_exe()
    except (ImportError, RuntimeError):
        raise UsageError(f"A video needs FFmpeg. {INSTALL}") from None


def _encoding(suffix: str, fps: float) -> list[str]:
    if suffix == ".gif":
        # A palette for each frame: one for the whole film would hold every frame until the end.
        palette = "split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1"
        fewer = f"fps={_FASTEST_GIF}:eof_action=pass," if fps > _FASTEST_GIF else ""
        # Whole frames: FFmpeg finds what changed by palette index, which a new palette upsets.
        return ["-vf", fewer + palette, "-gifflags", "0"]
    even_sides = "pad=ceil(iw/2)*2:ceil(ih/2)*2"  # which yuv420p, the form all players know, needs
    return ["-vf", even_sides, "-c:v", "libx264", "-pix_fmt", "yuv420p", "-movflags", "+faststart"]


class Film:
    """The file appears, whole, when the `with` block ends without an error."""

    def __init__(self, path: Path, fps: float) -> None:
        self._path, self._fps, self.frames = path, fps, 0
        self._process: Any = None

    def __enter__(self) -> Self:
        self._scratch = tempfile.TemporaryDirectory(prefix="canter-")
        self._draft = Path(self._scratch.name, f"film{self._path.suffix.lower()}")
        self._complaints = Path(self._scratch.name, "complaints")
        return self

    def add(self, frame: Any) -> None:
        """`frame` is uint8, [height, width, 3], and as large as the first."""
        if self._process is None:
            self._start(*frame.shape[:2])
        try:
            self._process.stdin.write(frame.tobytes())
        except OSError:
            raise self._failure() from None
        self.frames += 1

    def _start(self, height: int, width: int) -> None:
        source = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", f"{width}x{height}"]
        command = [_ffmpeg(), "-v", "error", *source, "-r", str(self._fps), "-i", "-"]
        command += [*_encoding(self._draft.suffix, self._fps), str(self._draft)]
        with self._complaints.open("wb") as complaints:
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=complaints)

    def _failure(self) -> StorageError:
        self._process.wait()
        said = self._complaints.read_text("utf-8", "replace").strip()
        return StorageError(f"FFmpeg could not encode {self._path}: {said}")

    def __exit__(self, failed: type[BaseException] | None, *_: object) -> None:
        with self._scratch:
            if self._process is None:
                return
            if failed:
                self._process.kill()
            with contextlib.suppress(OSError):
                self._process.stdin.close()
            if self._process.wait() and not failed:
                raise self._failure()
            if not failed:
                with self._draft.open("rb") as draft, replacing(self._path) as file:
                    shutil.copyfileobj(draft, file)
