"""A scene of splats, from a file or from tensors."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kernelwright.apps.splatting import arguments, formats, framing
from kernelwright.apps.splatting.rendering import rasterization
from kernelwright.base.errors import BadInput
from kernelwright.base.files import path_of
from kernelwright.base.target import device_or_current

NEAREST = 0.01  # of the distance to the subject, since a scene has no unit


@dataclass(frozen=True, eq=False)
class Scene:
    """Its fields are ``rasterization``'s first arguments. ``colors`` are harmonics, [N, K, 3]."""

    means: Tensor
    quats: Tensor
    scales: Tensor
    opacities: Tensor
    colors: Tensor

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], *, device: str | torch.device | None = None
    ) -> "Scene":
        """Reads a plain or compressed PLY file, or a ``.splat`` file."""
        path, there = path_of(path), device_or_current(device)
        try:
            splats = formats.decoded(path)
            if not len(splats.means):
                raise BadInput("it has no splats")
            if fault := arguments.fault_in(splats._asdict()):
                raise BadInput(fault)
        except OSError as error:
            raise BadInput(f"cannot read {path}: {error.strerror or error}") from error
        except BadInput as error:
            raise BadInput(f"cannot read {path}: {error}") from None
        return cls(*(each.to(there) for each in splats))

    @property
    def sh_degree(self) -> int:
        return math.isqrt(self.colors.shape[1]) - 1

    def render(
        self,
        width: int = 1280,
        height: int = 720,
        *,
        azimuth: float = 0.0,
        elevation: float = 10.0,
        zoom: float = 1.0,
        up: str = "-y",
        background: Sequence[float] = (1.0, 1.0, 1.0),
    ) -> Tensor:
        """The subject, framed, as [height, width, 3]. Angles are in degrees."""
        size = arguments.image_size(width, height)
        if not len(self.means):
            raise BadInput("a scene without splats cannot be framed")
        if fault := arguments.fault_in(vars(self)):
            raise BadInput(f"cannot render: {fault}")
        *camera, distance = framing.camera_for(
            self.means, self.scales, self.opacities, size, azimuth, elevation, zoom, up
        )
        view, intrinsics = (each[None].to(self.means) for each in camera)
        image, _, _ = rasterization(
            *(self.means, self.quats, self.scales, self.opacities, self.colors),
            *(view, intrinsics, width, height),
            near_plane=NEAREST * distance,
            far_plane=math.inf,
            sh_degree=self.sh_degree,
            packed=False,
            backgrounds=self.means.new_tensor(background),
        )
        return image[0]
