"""Seeded ways to damage a file's bytes, and the caps under which its reader must answer."""

import bz2
import io
import json
import re
import resource
import signal
import struct
import zipfile
import zlib
from contextlib import contextmanager
from pathlib import Path

SECONDS, BYTES = 5, 2**29  # of the CPU, which other work does not inflate, and of new memory
NUMBERS = "0", "-1", "1", "2", "255", "65536", "2147483648", str(2**63), "9" * 400, "9" * 5000
NUMBERS += "0.5", "-0.0", "1e308", "1e999", "NaN", "-Infinity"
TEXTS = "", " ", "0", "\0", "\ud800", "é٣", "../x", "/", "a" * 5000, "a/" * 3000, "(" * 3000
NESTS = "[" * 30 + "]" * 30, "[" * 900 + "]" * 900, '{"a":' * 10**4 + "0" + "}" * 10**4
VALUES = *NUMBERS, *map(json.dumps, TEXTS), *NESTS
VALUES += "null", "true", "false", "[]", "{}", "[null]", "[[]]", '["a"]', "[-1, 0]", '{"a": {}}'
PIECES = b"\n", b" ", b"\r", b"\0", b"\xff", b'"', b",", b"-", b"#", b"(" * 3000, b"[" * 3000


class TooSlow(BaseException):
    """No reader's ``except Exception`` hides it."""


@contextmanager
def capped():
    def interrupt(*_):
        raise TooSlow

    used = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    handler = signal.signal(signal.SIGPROF, interrupt)
    resource.setrlimit(resource.RLIMIT_DATA, (used + BYTES, limits[1]))
    signal.setitimer(signal.ITIMER_PROF, SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_DATA, limits)
        signal.signal(signal.SIGPROF, handler)


def in_bytes(data, draw):
    """Headers come first and archives' directories last, so both ends get more."""
    near = int(len(data) * draw.random() ** 3)
    at = draw.choice([near, max(len(data) - 1 - near, 0), draw.randrange(len(data) or 1)])
    span, flipped = draw.choice([1, 2, 8, 64]), bytes(b ^ 1 << at % 8 for b in data[at : at + 1])
    count = struct.pack("<q", draw.choice([-1, 0, 2**31 - 1, 2**40]))[: draw.choice([2, 4, 8])]
    new, length = draw.choice(
        [
            (flipped, 1),
            (draw.randbytes(span), span),
            (count, len(count)),
            (draw.choice(PIECES), draw.randrange(2)),
            (data[at : at + span], 0),
            (b"", span),
            (b"", len(data)),
        ]
    )
    return data[:at] + new + data[at + length :]


def in_numbers(data, draw):
    """Those that are written out. Counts come first."""
    if not (found := [*re.finditer(rb"\d+(\.\d+)?", data)]):
        return data
    number = found[int(len(found) * draw.random() ** 2)]
    new = draw.choice([*NUMBERS, *map(str, range(10))]).encode()
    return data[: number.start()] + new + data[number.end() :]


def in_lines(data, draw):
    lines = data.split(b"\n")
    at = draw.randrange(len(lines))
    key = lines[at].partition(b"=")[0] + b"= " + draw.choice(VALUES).encode()
    lines[at : at + 1] = draw.choice([[], [lines[at]] * 2, [draw.choice(lines)], [key]])
    return b"\n".join(lines)


def _places(holder):
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from _places(holder[key])


def in_json(data, draw):
    """A member goes, gets an odd value or another's, or is repeated thousands of times."""
    places = [*_places(root := [json.loads(data)])]
    (holder, key), (other, its_key) = draw.choice(places), draw.choice(places)
    value, way = draw.choice([*VALUES, *[json.dumps(other[its_key])] * 9]), draw.random()
    if way < 0.15 and holder is not root:
        del holder[key]
    elif way < 0.17 and isinstance(holder, list):
        holder += [holder[key]] * (2**17 // len(json.dumps(holder[key])))
    else:
        holder[key] = "<odd>"
    return json.dumps(root[0]).replace('"<odd>"', value).encode()


def in_json_lines(data, draw):
    lines = data.splitlines()
    lines[at] = in_json(lines[at := draw.randrange(len(lines))], draw)
    return b"\n".join(lines)


def in_header(data, draw):
    """Of a safetensors file, or in the JSON that its metadata holds."""
    end = 8 + struct.unpack_from("<Q", data)[0]
    header, damage = json.loads(data[8:end]), draw.choice([in_json, in_json, in_numbers])
    if "kernelwright" in (metadata := header.get("__metadata__", {})) and draw.random() < 0.6:
        metadata["kernelwright"] = damage(metadata["kernelwright"].encode(), draw).decode()
        text = json.dumps(header).encode()
    else:
        text = damage(data[8:end], draw)
    return struct.pack("<Q", len(text)) + text + data[end:]


def in_weights(data, draw):
    """With checksums that fit, so that the checks behind them are reached."""
    end = 8 + struct.unpack_from("<Q", data)[0]
    header, body = json.loads(data[8:end]), bytearray(data[end:])
    about = json.loads(header["__metadata__"]["kernelwright"])
    start, stop = header[name := draw.choice([*about["crc32"]])]["data_offsets"]
    body[draw.randrange(start, stop)] = draw.choice([0, 127, 128, 255, draw.randrange(256)])
    about["crc32"][name] = zlib.crc32(body[start:stop])
    layers = json.dumps(about["layers"]).encode()
    layers = draw.choice([in_json(layers, draw), layers]).decode()
    description = json.dumps(about | {"layers": "<odd>"}).replace('"<odd>"', layers)
    text = json.dumps(header | {"__metadata__": {"kernelwright": description}}).encode()
    return struct.pack("<Q", len(text)) + text + body


def in_table(data, draw):
    """With a checksum that fits, so that the checks behind it are reached."""
    end = 16 + struct.unpack_from("<I", data, 12)[0]
    description, body = data[16:end], bytearray(data[end:-4])
    if draw.random() < 0.4:
        description = draw.choice([in_json, in_numbers])(description, draw)
    else:
        body[draw.randrange(len(body))] = draw.choice([0, 1, 128, 255, draw.randrange(256)])
    data = data[:12] + struct.pack("<I", len(description)) + description + body
    return data + struct.pack("<I", zlib.crc32(data))


def in_member(data, draw):
    """Of a zip file, with checksums that fit. It may be compressed, and then to a thousandth."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    name, way = draw.choice([*members]), draw.random()
    if way < 0.1:
        del members[name]
    elif way < 0.12:
        members[name] += bytes(2**23)
    elif way < 0.25:  # in the padding of a NumPy header
        members[name] = re.sub(rb"\((.*)\), } {12}", rb"(9999999999, \1), }", members[name])
    else:
        damage = in_json if name.endswith("/model.json") else draw.choice([in_bytes, in_numbers])
        members[name] = damage(members[name], draw)
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def in_bzip2(data, draw):
    """Streams may follow each other, so a few kilobytes can unpack to gigabytes."""
    if draw.random() < 0.02:
        return bz2.compress(b"9 9 2000000000 ") + bz2.compress(b"1.000000 " * 2**15) * 2**12
    return bz2.compress(in_numbers(bz2.decompress(data), draw))
