"""``rasterization``, with the arguments and results of gsplat 1.5's."""

import math
import weakref
from collections.abc import Mapping
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from kernelwright.apps.splatting import arguments
from kernelwright.base.errors import BadInput
from kernelwright.ops import settings
from kernelwright.ops.splatting import binning, blending, projecting, reference
from kernelwright.ops.splatting import reference_projection as plain
from kernelwright.ops.splatting.records import TILE, Frame, NotFinite, Projection, tile_grid


def _why_no_kernels(means: Tensor) -> str | None:
    if not settings.has_kernels(means.device):
        return "the kernels need a card from sm_80"
    return None if means.dtype == torch.float32 else "the kernels take float32"


def _why_plain_projection(
    given: Mapping[str, Tensor], degree: int | None, model: str
) -> str | None:
    causes = {
        f"the camera model {model}": model != "pinhole",
        "covars": "covars" in given,
        "a gradient of Ks": given["Ks"].requires_grad and torch.is_grad_enabled(),
        f"harmonics of degree {degree}": (degree or 0) > projecting.MOST_DEGREE,
        "harmonics for each camera": (
            degree is not None and given["colors"].dim() > given["means"].dim() + 1
        ),
    }
    return next((cause for cause, holds in causes.items() if holds), None)


def _projected(
    given: Mapping[str, Tensor], frame: Frame, degree: int | None, model: str, on_kernels: bool
) -> Projection:
    """With the batch's dimensions in front, and with colours."""
    if given["means"].dim() > 2:
        scenes = zip(*(each.unbind() for each in given.values()), strict=True)
        options = frame, degree, model, on_kernels
        parts = [_projected(dict(zip(given, each, strict=True)), *options) for each in scenes]
        return Projection(*map(torch.stack, zip(*parts, strict=True)))
    means, colors = given["means"], given["colors"]
    rest = given["opacities"], None if degree is None else colors, given["viewmats"], given["Ks"]
    if on_kernels:
        found = projecting.project(
            means, given["quats"], given["scales"], *rest, frame, degree or 0
        )
    else:
        shapes = given.get("covars")
        if shapes is None:
            shapes = plain.covariances(given["quats"], given["scales"])
        else:  # as gsplat, which reads the upper triangle alone
            shapes = shapes.triu() + shapes.triu(1).mT
        found = plain.project(means, shapes, *rest, frame, degree or 0, model)
    if degree is not None:
        return found
    return found._replace(colors=colors.expand(*found.depths.shape, colors.shape[-1]))


def _tap_for(means2d: Tensor) -> Tensor:
    """Its gradient becomes ``means2d.absgrad``, which gsplat's densification reads."""
    tap, shown = torch.zeros_like(means2d, requires_grad=True), weakref.ref(means2d)

    def hand_over(tap: Tensor) -> None:
        if (target := shown()) is not None:
            target.absgrad = tap.grad  # type: ignore[attr-defined]
        tap.grad = None

    tap.register_post_accumulate_grad_hook(hand_over)
    return tap


def rasterization(
    means: Tensor,
    quats: Tensor | None,
    scales: Tensor | None,
    opacities: Tensor,
    colors: Tensor,
    viewmats: Tensor,
    Ks: Tensor,
    width: int,
    height: int,
    near_plane: float = 0.01,
    far_plane: float = 1e10,
    radius_clip: float = 0.0,
    eps2d: float = 0.3,
    sh_degree: int | None = None,
    packed: bool = True,
    tile_size: int = 16,
    backgrounds: Tensor | None = None,
    render_mode: Literal["RGB", "D", "ED", "RGB+D", "RGB+ED"] = "RGB",
    sparse_grad: bool = False,
    absgrad: bool = False,
    rasterize_mode: Literal["classic", "antialiased"] = "classic",
    channel_chunk: int = 32,
    distributed: bool = False,
    camera_model: Literal["pinhole", "ortho", "fisheye"] = "pinhole",
    segmented: bool = False,
    covars: Tensor | None = None,
    with_ut: bool = False,
    with_eval3d: bool = False,
    radial_coeffs: Tensor | None = None,
    tangential_coeffs: Tensor | None = None,
    thin_prism_coeffs: Tensor | None = None,
    ftheta_coeffs: object = None,
    rolling_shutter: object = None,
    viewmats_rs: Tensor | None = None,
) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """Draws Gaussians: images [..., C, height, width, D], their alphas, and how they came about.

    ``tile_size``, ``channel_chunk`` and ``segmented`` tune gsplat's kernels, and do nothing here.
    """
    arguments.check_choices(
        render_mode=render_mode, rasterize_mode=rasterize_mode, camera_model=camera_model
    )
    arguments.refuse(
        sparse_grad=sparse_grad,
        distributed=distributed,
        with_ut=with_ut,
        with_eval3d=with_eval3d,
        radial_coeffs=radial_coeffs,
        tangential_coeffs=tangential_coeffs,
        thin_prism_coeffs=thin_prism_coeffs,
        ftheta_coeffs=ftheta_coeffs,
        rolling_shutter=getattr(rolling_shutter, "name", rolling_shutter) not in (None, "GLOBAL"),
        viewmats_rs=viewmats_rs,
    )
    limits = {"near_plane": near_plane, "far_plane": far_plane, "radius_clip": radius_clip}
    frame = arguments.frame_of(width, height, rasterize_mode != "classic", **limits, eps2d=eps2d)
    if sh_degree is not None:
        sh_degree = arguments.whole_number("sh_degree", sh_degree, 0, arguments.MOST_DEGREE)
    given: dict[str, Any] = {"means": means, "opacities": opacities, "colors": colors}
    given |= {"quats": quats, "scales": scales} if covars is None else {"covars": covars}
    given |= {"viewmats": viewmats, "Ks": Ks}
    behind = {} if backgrounds is None or "RGB" not in render_mode else {"backgrounds": backgrounds}
    arguments.check_tensors(given | behind, sh_degree, frame)

    no_kernels = _why_no_kernels(means)
    cause = no_kernels or _why_plain_projection(given, sh_degree, camera_model)
    route = f"kernels, after a projection in PyTorch for {cause}" if cause else "kernels"
    with torch.autocast(means.device.type, enabled=False):
        projection = _projected(given, frame, sh_degree, camera_model, not cause)
        options = frame, render_mode, packed, absgrad, not no_kernels
        try:
            image, alphas, meta = _drawn(projection, behind.get("backgrounds"), *options)
        except NotFinite as error:
            raise BadInput(f"cannot render: {arguments.fault_in(given) or error}") from None
    return image, alphas, meta | {"route": f"PyTorch: {no_kernels}" if no_kernels else route}


def _drawn(
    projection: Projection,
    backgrounds: Tensor | None,
    frame: Frame,
    mode: str,
    packed: bool,
    absgrad: bool,
    on_kernels: bool,
) -> tuple[Tensor, Tensor, dict[str, Any]]:
    *views, splats = projection.depths.shape
    images, size, image_ids = math.prod(views), (frame.width, frame.height), None
    meta: dict[str, Any] = dict.fromkeys(("batch_ids", "camera_ids", "gaussian_ids"))
    if packed:
        places = projection.radii[..., 0].flatten().nonzero()[:, 0]
        projection = Projection(
            *(t.flatten(0, len(views)).index_select(0, places) for t in projection)
        )
        image_ids = places // max(splats, 1)
        numbers = image_ids // views[-1], image_ids % views[-1], places % max(splats, 1)
        meta = dict(zip(meta, numbers, strict=True))
    last = projection.depths.dim() - 1
    means2d, depths, conics, opacities, colors, radii = (t.flatten(0, last) for t in projection)
    if backgrounds is not None:
        backgrounds = backgrounds.expand(*views, -1).reshape(images, -1)
    if mode != "RGB":
        colors = torch.cat([colors, depths[:, None]], 1) if "RGB" in mode else depths[:, None]
        backgrounds = None if backgrounds is None else F.pad(backgrounds, (0, 1))
    tap = None
    if absgrad and means2d.requires_grad:
        if colors.shape[1] > blending.MOST_CHANNELS:
            raise BadInput(f"absgrad takes up to {blending.MOST_CHANNELS} channels")
        tap = _tap_for(projection.means2d).flatten(0, last)

    binned = binning.binned if on_kernels else reference.binned
    bins = binned(radii, means2d, depths, colors, image_ids, images, *size)
    shown = means2d, conics, opacities, colors, backgrounds, tap, bins.listed, bins.starts, *size
    image, alphas = blending.blend(*shown) if on_kernels else reference.blend(*shown)
    if mode.endswith("ED"):
        image = torch.cat([image[..., :-1], image[..., -1:] / alphas.clamp(min=1e-10)], 3)

    columns, rows = tile_grid(*size)
    meta |= {name: each for name, each in projection._asdict().items() if name != "colors"}
    meta |= {
        "tiles_per_gauss": bins.counts.view(projection.depths.shape),
        "flatten_ids": bins.listed,
        "isect_offsets": bins.starts[:-1].view(*views, rows, columns),
        "tile_width": columns,
        "tile_height": rows,
        "tile_size": TILE,
        "width": frame.width,
        "height": frame.height,
        "n_batches": images // views[-1],
        "n_cameras": views[-1],
    }
    return image.unflatten(0, views), alphas.unflatten(0, views), meta
