"""Scene files, the framing, and ``kernelwright render``."""

import json
import math
import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

from examples.fit_splats import knot
from kernelwright import BadInput
from kernelwright.apps.splatting import Scene
from kernelwright.cli.main import app

KINDS = {"f4": "float", "f8": "double", "u4": "uint", "u1": "uchar"}
C0 = 0.28209479177387814


def ply(form="binary_little_endian", newline="\n", **elements):
    """Each element is a dictionary of columns."""
    lines, body = ["ply", f"format {form} 1.0", "comment made by a test, in Zürich"], b""
    for name, columns in elements.items():
        rows = np.rec.fromarrays([*columns.values()], names=[*columns])
        lines.append(f"element {name} {len(rows)}")
        lines += [f"property {KINDS[each.dtype.str[1:]]} {key}" for key, each in columns.items()]
        if form == "ascii":
            body += "".join(" ".join(map(repr, row)) + newline for row in rows.tolist()).encode()
        else:
            body += rows.astype(rows.dtype.newbyteorder(">" if "big" in form else "<")).tobytes()
    return newline.join([*lines, "end_header", ""]).encode() + body


def columns_of(scene):
    groups = {"f_dc": scene.colors[:, 0], "f_rest": scene.colors[:, 1:].mT.flatten(1)}
    groups |= {"scale": scene.scales.log(), "rot": scene.quats}
    columns = dict(zip("xyz", scene.means.T, strict=True)) | {"opacity": scene.opacities.logit()}
    columns |= {f"{stem}_{at}": x for stem, table in groups.items() for at, x in enumerate(table.T)}
    return {name: each.numpy().copy() for name, each in columns.items()}


def drawn(degree=1, splats=5):
    sizes = [3], [4], [3], [], [(degree + 1) ** 2, 3]
    return Scene(*(torch.rand(splats, *each) * 0.9 + 0.05 for each in sizes))


@pytest.fixture
def loaded(tmp_path):
    def load(content, name="my scene.ply"):
        (tmp_path / name).write_bytes(content)
        return Scene.load(str(tmp_path / name), device="cpu")

    return load


@pytest.mark.parametrize("newline", ["\n", "\r\n", " \n"])
@pytest.mark.parametrize("form", ["binary_little_endian", "binary_big_endian", "ascii"])
@pytest.mark.parametrize("degree", [0, 3])
def test_plain_files_are_read_by_name(loaded, degree, form, newline):
    scene = drawn(degree)
    scene.opacities[0] = 1  # whose logit is infinite
    columns = [*columns_of(scene).items(), ("nx", np.zeros(5)), ("red", np.ones(5, np.uint8))]
    random.Random(degree).shuffle(columns)
    content = ply(form, newline, vertex=dict(columns))
    no_faces = b"element face 0\nproperty list uchar int vertex_indices\nend_header"
    for each in (
        content,
        b"\xef\xbb\xbf" + content + b"\n",
        content.replace(b"end_header", no_faces),
    ):
        torch.testing.assert_close(vars(found := loaded(each)), vars(scene))
        assert found.sh_degree == degree


def compressed(with_rgb=True, with_harmonics=True):
    """The last of 257 splats is in the second chunk."""
    bounds = {"x": (0, 2), "y": (-1, 1), "z": (4, 8)} | {f"scale_{x}": (-3, -1) for x in "xyz"}
    bounds |= dict.fromkeys("rgb", (0.25, 0.75)) if with_rgb else {}
    chunk = {
        f"{end}_{name}": np.array([9, both[at]], np.float32)
        for at, end in enumerate(("min", "max"))
        for name, both in bounds.items()
    }
    words = {
        "position": 2047 << 21 | 341 << 11 | 0,
        "rotation": 2 << 30 | 1023 << 20 | 341 << 10 | 682,
        "scale": 0 << 21 | 1023 << 11 | 2047,
        "color": 255 << 24 | 0 << 16 | 51 << 8 | 102,
    }
    vertex = {f"packed_{name}": np.full(257, word, np.uint32) for name, word in words.items()}
    higher = {"sh": {f"f_rest_{at}": np.full(257, 17 * at, np.uint8) for at in range(9)}}
    return {"chunk": chunk, "vertex": vertex} | (higher if with_harmonics else {})


@pytest.mark.parametrize("is_recent", [False, True])
def test_compressed_files(loaded, is_recent):
    scene = loaded(ply(**compressed(is_recent, is_recent)))
    sixth = math.sqrt(2) / 6
    assert scene.means[-1].tolist() == pytest.approx([2, -1 / 3, 4])
    assert scene.means[255].tolist() == [9, 9, 9] and scene.opacities[-1].item() == pytest.approx(
        0.4
    )
    assert scene.scales[-1].log().tolist() == pytest.approx([-3, -1, -1])
    assert scene.quats[-1].tolist() == pytest.approx([3 * sixth, -sixth, math.sqrt(7 / 18), sixth])
    rgb = [0.75, 0.25, 0.35] if is_recent else [1, 0, 0.2]
    assert (scene.colors[-1, 0] * C0 + 0.5).tolist() == pytest.approx(rgb, abs=1e-6)
    higher = torch.arange(9).view(3, 3).T * 8 / 15 - 4 if is_recent else torch.empty(0, 3)
    torch.testing.assert_close(scene.colors[-1, 1:], higher)


SPLAT = np.array([1, 2, 3, 0.1, 0.2, 0.3], "<f4").tobytes() + bytes(
    [255, 0, 51, 102, 0, 128, 192, 128]
)


def test_splat_files(loaded):
    scene = loaded(SPLAT * 2, "SCENE.SPLAT")
    assert scene.means.tolist() == [[1, 2, 3]] * 2 and scene.quats[1].tolist() == [-1, 0, 0.5, 0]
    found = torch.cat([scene.scales[1], scene.colors[1, 0] * C0 + 0.5, scene.opacities[1:]])
    assert found.tolist() == pytest.approx([0.1, 0.2, 0.3, 1, 0, 0.2, 0.4], abs=1e-6)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "scene.splat").write_bytes(SPLAT)
    assert len(Scene.load("~/scene.splat").means) == 1


def test_a_file_that_is_cut_anywhere_is_called_truncated(loaded):
    for content in (ply(vertex=columns_of(drawn())), ply(**compressed())):
        for length in [*range(4, len(content), 13), len(content) - 1]:
            with pytest.raises(BadInput, match=r"my scene\.ply: it is truncated"):
                loaded(content[:length])
    with pytest.raises(BadInput, match="truncated"):
        loaded(ply("ascii", vertex=columns_of(drawn()))[:-40])
    with pytest.raises(BadInput, match="truncated: its 63 bytes"):
        loaded((SPLAT * 2)[:-1], "scene.splat")


def test_bad_files_name_their_cause(loaded, tmp_path):
    columns = columns_of(drawn())
    good, short = ply(vertex=columns), compressed()
    short["chunk"] = {name: each[:1] for name, each in short["chunk"].items()}
    causes = {
        r"means\[3, 1\] is nan": ply(vertex=columns | {"y": np.array([0, 0, 0, np.nan, 0])}),
        r"scales\[0, 2\] is inf": ply(vertex=columns | {"scale_2": np.full(5, 100.0)}),
        r"quats\[0\] is zero": ply(vertex=columns | {f"rot_{k}": np.zeros(5) for k in range(4)}),
        "lacks the property 'f_dc_0'": ply(vertex={x: columns[x] for x in "xyz"}),
        "10 properties f_rest": ply(vertex=columns | {"f_rest_9": np.ones(5)}),
        "has no splats": ply(vertex={name: each[:0] for name, each in columns.items()}),
        "promises 100,000,000,000 rows": good.replace(b"vertex 5", b"vertex 100000000000"),
        "bytes follow its last row": good.replace(b"vertex 5", b"vertex 4"),
        "follow its last row": ply("ascii", vertex=columns).replace(b"vertex 5", b"vertex 4"),
        "'y' twice": good.replace(b"float z", b"float y"),
        "as a mesh does": good.replace(b"float z", b"list uchar int z"),
        "'property half z', which is not PLY": good.replace(b"float z", b"half z"),
        "header is longer": b"ply\n" + b"comment on and on\n" * 2**16,
        "do not cover 257 splats": ply(**short),
        "does not begin as a PLY": b"version https://git-lfs",
    }
    for cause, content in causes.items():
        with pytest.raises(BadInput, match=cause):
            loaded(content)
    for path, cause in ((tmp_path, "Is a directory"), (tmp_path / "absent.ply", "No such file")):
        with pytest.raises(BadInput, match=cause):
            Scene.load(path)


def covered(scene, *size, **options):
    """The share of the image's height and width that the subject spans, and whether it is whole."""
    is_drawn = scene.render(*size, background=(9, 9, 9), **options).amax(2) < 5
    spans = [is_drawn.any(dim).nonzero() for dim in (1, 0)]
    shares = [
        (each[-1] - each[0]).item() / n for each, n in zip(spans, is_drawn.shape, strict=True)
    ]
    return shares, is_drawn[1:-1, 1:-1].sum() == is_drawn.sum()


@pytest.mark.parametrize("unit, place", [(1, 0), (1e-4, 0), (1e4, 1e6)])
@pytest.mark.parametrize("size", [(96, 48), (48, 96)])
def test_the_subject_fills_the_frame_whatever_its_unit_and_its_floaters(unit, place, size):
    scene = knot("cpu")
    scene.means[::40] = torch.randn(10, 3) * 500
    scene.means.mul_(unit).add_(place), scene.scales.mul_(unit)
    shares, is_whole = covered(scene, *size)
    assert is_whole and max(shares) > 0.6


@pytest.mark.parametrize("up", ["-y", "+y", "-z", "+z", "-x", "+x"])
def test_up_is_up(up):
    scene, axis = drawn(0, 2), torch.eye(3)["xyz".index(up[1])] * float(up[0] + "1")
    scene.means[:], scene.scales[:], scene.opacities[:] = torch.stack([axis, -axis]), 0.2, 1
    scene.colors[:, 0] = torch.tensor([[2.0, -2, -2], [-2, -2, 2]])
    top, bottom = scene.render(16, 32, up=up, background=(0, 0, 0)).view(2, -1, 3).sum(1)
    assert top[0] > 10 * top[2] and bottom[2] > 10 * bottom[0]


def test_the_command(tmp_path):
    scene, out = tmp_path / "a knot.ply", tmp_path / "new folder" / "image.png"
    scene.write_bytes(ply(vertex=columns_of(knot("cpu"))))
    command = ["render", str(scene), "--width", "60", "--height", "40", "--json", "--out"]
    done = CliRunner().invoke(app, [*command, str(out), "--background", "#0000ff", "--up", "-z"])
    assert json.loads(done.stdout)["splats"] == 400
    pixels = np.array(Image.open(out))
    assert pixels.shape == (40, 60, 3) and pixels[0, 0].tolist() == [0, 0, 255]
    assert (pixels[..., 0] > 128).mean() > 0.02
    before = out.read_bytes()
    scene.write_bytes(scene.read_bytes()[:-9])
    for rest, cause in (
        ([str(out)], "truncated"),
        ([str(scene)], "--out must end in"),
        ([str(out), "--background", "nice"], "no colour"),
    ):
        failed = CliRunner().invoke(app, [*command, *rest])
        assert failed.exit_code == 2 and cause in json.loads(failed.stdout)["error"]
    assert out.read_bytes() == before


def test_the_guitar():
    path = Path(os.environ.get("KERNELWRIGHT_DATA", ""), "guitar.compressed.ply")
    if not path.exists():
        pytest.skip("KERNELWRIGHT_DATA has no guitar")
    scene = Scene.load(path)
    assert scene.means.mean(0).tolist() == pytest.approx([0.2255, -1.4639, 0.1901], abs=1e-4)
    assert scene.opacities.mean().item() == pytest.approx(0.38887, abs=1e-5)
    assert scene.scales.median().item() == pytest.approx(0.003572, abs=1e-6)
    (tall, wide), is_whole = covered(scene, 128, 128)
    assert is_whole and tall > 0.8 > 2 * wide
