"""Bundle adjustment, with the files and the camera of "Bundle Adjustment in the Large"."""

import bz2
import io
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.spatial import transform

from kernelwright.apps.least_squares.problem import Factor, Variables
from kernelwright.apps.least_squares.solver import Solution, solve
from kernelwright.apps.least_squares.symbolic.geometry import Pose
from kernelwright.base.errors import BadInput
from kernelwright.base.files import replacing
from kernelwright.base.reading import MOST_EXPANSION, most_unpacked

MOST_BYTES = 2**32  # of text
BYTES_AT_ONCE = 2**22
CAMERA = Pose, 3  # then the focal length and two radial coefficients
SECTIONS = {"observation": 4, "camera": 9, "point": 3}  # the numbers of each


def reprojection(camera: tuple[Pose, np.ndarray], point: np.ndarray, pixel: np.ndarray) -> Any:
    pose, (focal, second, fourth) = camera
    seen = pose * point
    flat = -seen[:2] / seen[2]  # the camera looks down its negative z axis
    square = flat @ flat
    return flat * (focal * (1 + square * (second + fourth * square))) - pixel


def _is_number(word: str) -> bool:
    try:
        return np.array([word], np.float64).size == 1
    except ValueError:
        return False


def _numbers(path: Path) -> np.ndarray:
    opener: Any = bz2.open if path.suffix.lower() == ".bz2" else open
    found, header, line, size, count = [np.empty(0)], list[float](), 1, 0, 0
    too_large = BadInput(f"{path} has over {MOST_BYTES:,} bytes of text")
    if path.stat().st_size > MOST_BYTES:
        raise too_large
    with opener(path, "rt", encoding="utf-8-sig") as file:
        while text := file.read(BYTES_AT_ONCE):
            while (last := file.read(1)).strip() and len(text) < BYTES_AT_ONCE + 100:
                text += last  # the rest of a number
            if (size := size + len(text := text + last)) > MOST_BYTES:
                raise too_large
            if opener is not open and size > most_unpacked(path):
                raise BadInput(f"{path} unpacks to over {MOST_EXPANSION} times its size")
            try:
                found.append(np.array(text.split(), np.float64))
            except ValueError:
                lines = enumerate(text.split("\n"), line)
                at, word = next((n, w) for n, s in lines for w in s.split() if not _is_number(w))
                raise BadInput(f"{path}, line {at}: {word[:40]!r} is not a number") from None
            line += text.count("\n")
            header += found[-1][: 3 - len(header)].tolist()
            count += len(found[-1])
            if len(header) == 3 and not count <= 3 + 9 * header[0] + 3 * header[1] + 4 * header[2]:
                break  # it will be refused, however much more it unpacks to
    return np.concatenate(found)


class Bundle(NamedTuple):
    """A camera is a rotation vector, a translation, a focal length and two coefficients."""

    cameras: np.ndarray
    points: np.ndarray
    camera_indices: np.ndarray
    point_indices: np.ndarray
    pixels: np.ndarray

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            numbers = _numbers(path)
        except UnicodeDecodeError as error:
            raise BadInput(f"{path} is not UTF-8 text; if it is bzip2, name it .bz2") from error
        except (OSError, EOFError) as error:
            cause = getattr(error, "strerror", None) or error
            raise BadInput(f"cannot read {path}: {cause}") from error
        header, numbers = numbers[:3], numbers[3:]
        if len(header) < 3 or not all(0 <= count < 2**31 and count % 1 == 0 for count in header):
            raise BadInput(f"{path} must begin with counts of cameras, points and observations")
        counts = dict(zip(("camera", "point", "observation"), map(int, header), strict=True))

        tables = []
        for what, width in SECTIONS.items():
            if len(numbers) < (size := counts[what] * width):
                done = f"{len(numbers) // width:,} of its {counts[what]:,} {what}s"
                raise BadInput(f"{path} is truncated: it ends after {done}")
            table, numbers = numbers[:size].reshape(-1, width), numbers[size:]
            if len(faults := np.argwhere(~np.isfinite(table))):
                row, column = faults[0]
                raise BadInput(f"{path}: {what} {row} has {table[row, column]} in it")
            tables.append(table)
        if len(numbers):
            raise BadInput(f"{path} has more numbers than its counts call for")
        seen, cameras, points = tables
        for what, indices in zip(("camera", "point"), seen.T, strict=False):
            if (is_wrong := (indices < 0) | (indices >= counts[what]) | (indices % 1 != 0)).any():
                row = is_wrong.argmax()
                named = f"observation {row} names {what} {indices[row]:.15g}"
                raise BadInput(f"{path}: {named}, but they are numbered 0 to {counts[what] - 1}")
        return cls(cameras, points, seen[:, 0].astype(int), seen[:, 1].astype(int), seen[:, 2:])

    def write(self, path: Path) -> None:
        """Every number has the digits that read back as the same float64."""
        seen = zip(*(each.tolist() for each in self[2:]), strict=True)
        with replacing(path) as file:
            packed: Any = bz2.open(file, "wb") if path.suffix.lower() == ".bz2" else file  # noqa: SIM115
            text = io.TextIOWrapper(packed, "utf-8")
            text.write(f"{len(self.cameras)} {len(self.points)} {len(self.pixels)}\n")
            text.writelines(f"{camera} {point} {x!r} {y!r}\n" for camera, point, (x, y) in seen)
            for table in self[:2]:
                text.writelines(f"{value!r}\n" for value in table.ravel().tolist())
            if text.detach() is not file:
                packed.close()

    def camera_records(self) -> np.ndarray:
        """As ``CAMERA`` stores them."""
        turns = transform.Rotation.from_rotvec(self.cameras[:, :3])
        return np.hstack([turns.as_quat(), self.cameras[:, 3:]])

    def with_values(self, records: np.ndarray, points: np.ndarray) -> Self:
        turns = transform.Rotation.from_quat(records[:, :4].astype(np.float64)).as_rotvec()
        cameras = np.hstack([turns, records[:, 4:]])
        return self._replace(cameras=cameras, points=points.astype(np.float64))

    def adjusted(
        self, loss: str = "linear", f_scale: float = 1.0, **options: Any
    ) -> tuple[Self, Solution]:
        """``options`` are those of ``solve``."""
        cameras, points = Variables(self.camera_records(), CAMERA), Variables(self.points)
        given = cameras[self.camera_indices], points[self.point_indices], self.pixels
        solution = solve(Factor(reprojection, *given, loss=loss, f_scale=f_scale), **options)
        return self.with_values(solution[cameras], solution[points]), solution
