"""The vertices of meshes and scans: PLY, PCD, OFF, OBJ and PTS."""

import io
import re
import tempfile

import numpy as np

from measureformer.io._arrays import damage, join, optional
from measureformer.io._columns import WEIGHT_NAMES, Request, Selection, fold, require_size

_Properties = dict[str, np.ndarray]

_PLY = r"ply[ \r]*\nformat "
_PCD = r"(?:#.*\n|\s)*+(?:VERSION .*\n)?FIELDS .*\nSIZE "
_OFF = r"(?:#.*\n|\s)*+(?:ST)?C?N?(4?n?)OFF(?=(?:#.*\n|\s)*+\d+[ \t]+\d)"
_OBJ_VERTEX = r"(?m)^[ \t]*v[ \t]+([-+.\d][^#\n]*)"
_NOT_OBJ = r"(?m)^[ \t]*(?!(?:v[tnp]?|[fgolps]|mtllib|usemtl)\s)[^#\s]"
_PTS = r"[ \t\n]*\d{1,30}[ \t]*\n[ \t\n]*(?:[-+.\deE]+[ \t]+){2,}[-+.\deE]+[ \t]*(?:\n|$)"


def read_binary_vertices(data: bytes, request: Request) -> Selection | None:
    """Read a binary PLY or PCD file, or return None if it is neither."""
    head = data[: 2**16].decode("latin-1")
    if re.match(f"{_PLY}binary", head):
        return _from_vertices(_ply(data), request)
    if re.match(_PCD, head) and "\nDATA binary" in head:
        return _from_vertices(_pcd(data, request), request)
    return None


def read_text_vertices(text: str, suffix: str, request: Request) -> Selection | None:
    """Read a PLY, PCD, OFF, OBJ or PTS file in text, or return None if it is none of them."""
    # Values in text are read with all their digits, whatever type the header declares.
    if re.match(_PLY, text):
        vertices = _ply(re.sub(r"property float(32)? ", "property double ", text).encode())
    elif re.match(_PCD, text):
        text = re.sub(r"(?m)^SIZE .*", lambda line: line[0].replace("4", "8"), text)
        text = "\n".join(" ".join(line.split()) for line in text.split("\n"))
        vertices = _pcd(text.encode(), request)
    elif start := re.match(_OFF, text):
        vertices = _off(start, request)
    elif (suffix == ".obj" or not re.search(_NOT_OBJ, text)) and re.search(_OBJ_VERTEX, text):
        vertices = _obj(text, request)
    elif re.match(_PTS, text):
        vertices = _pts(text)
    else:
        return None
    return _from_vertices(vertices, request)


def _ply(data: bytes) -> _Properties:
    plyfile = optional("plyfile", "PLY")
    header, end, body = data.partition(b"end_header")
    for count in re.findall(rb"element vertex (\d{1,30})", header):
        require_size(int(count), 1)
    # plyfile takes only ASCII in comments, and is quick only on a file that it can map.
    header = re.sub(rb"[^\x00-\x7f]", b"?", header)
    with tempfile.TemporaryFile() as file:
        file.writelines([header, end, body])
        file.seek(0)
        is_text = b"format ascii" in header
        with damage(), io.TextIOWrapper(file, "ascii") if is_text else file as stream:
            vertices = np.array(plyfile.PlyData.read(stream)["vertex"].data)
            rest = stream.read().strip()
    if rest:
        raise ValueError("it holds more than its header declares. Save it again.")
    return {name: vertices[name] for name in vertices.dtype.names or ()}


def _pcd(data: bytes, request: Request) -> _Properties:
    pypcd4 = optional("pypcd4", "PCD")
    for count in re.findall(rb"\nPOINTS (\d{1,30})", data[: 2**16]):
        require_size(int(count), 1)
    with damage():
        cloud = pypcd4.PointCloud.from_fileobj(io.BytesIO(data))
    points = np.atleast_1d(cloud.pc_data)
    _require_count(cloud.metadata.points, len(points))
    # The names that pypcd4 gives to padding start with #.
    fields = {name: points[name] for name in points.dtype.names or () if name[0] != "#"}
    missed = np.all([np.isnan(fields[axis]) for axis in "xyz" if axis in fields] or [False], axis=0)
    if not missed.any():
        return fields
    request.notices.append(
        f"left out {missed.sum():,} of {len(points):,} points, which NaN marks as not measured."
    )
    return {name: values[~missed] for name, values in fields.items()}


def _off(start: re.Match[str], request: Request) -> _Properties:
    off = optional("trimesh.exchange.off", "OFF")
    if start[1]:
        raise ValueError("only three-dimensional OFF files are read. Save the vertices as CSV.")
    body = re.sub("#.*", "", start.string[start.end() :])
    lines = [line for line in body.split("\n") if line.strip()]
    with damage():
        count, faces = map(int, lines[0].split()[:2])
        vertices = off.load_off(io.StringIO("\n".join([f"OFF\n{count} 0", *lines[1:]])))["vertices"]
    # With a wrong count, faces would pass for vertices or the reverse.
    if len(lines) - 1 != count + faces:
        raise ValueError(
            f"it declares {count:,} vertices and {faces:,} faces, but has {len(lines) - 1:,} rows. "
            "Copy or save it again."
        )
    return _xyz(vertices, lines[1 : count + 1], request)


def _obj(text: str, request: Request) -> _Properties:
    obj = optional("trimesh.exchange.obj", "OBJ")
    lines = re.findall(r"(?m)^[ \t]*v[ \t]+([^#\n]*)", text.replace("\\\n", " "))
    require_size(len(lines), 3)
    # Given the faces too, trimesh would drop the unused vertices and repeat those on seams.
    with damage():
        vertices = obj.load_obj(io.StringIO("".join(f"v {line}\n" for line in lines)))["vertices"]
    return _xyz(vertices, lines, request)


def _xyz(vertices: np.ndarray, lines: list[str], request: Request) -> _Properties:
    widths = [len(line.split()) for line in lines] or [3]
    if min(widths) < 3:
        raise ValueError(
            f"vertex {widths.index(min(widths))} (counting from 0) has fewer than three "
            "coordinates. Copy or save the file again."
        )
    if max(widths) > 3:
        request.notices.append("left out what follows x, y and z in each vertex, such as colours.")
    return dict(zip("xyz", vertices.T, strict=True))


def _pts(text: str) -> _Properties:
    """Read a scanner's blocks of points, each below a line that counts them."""
    require_size(text.count("\n"), 1)
    _, *parts = re.split(r"(?m)^[ \t]*(\d{1,30})[ \t]*$", text)
    lines = []
    for count, block in zip(parts[::2], parts[1::2], strict=True):
        rows = [row for row in block.split("\n") if row.partition("#")[0].strip()]
        _require_count(int(count), len(rows))
        lines += rows
    with damage():
        table = np.loadtxt(lines, ndmin=2)
    extras = {4: ["intensity"], 6: ["r", "g", "b"], 7: ["intensity", "r", "g", "b"]}
    width = table.shape[1]
    names = ["x", "y", "z", *extras.get(width, map(str, range(3, width)))]
    return dict(zip(names, table.T, strict=True))


def _require_count(declared: int, found: int) -> None:
    if declared != found:
        raise ValueError(
            f"it declares {declared:,} points, but has {found:,}. Correct the count, or copy the "
            "file again."
        )


def _from_vertices(vertices: _Properties, request: Request) -> Selection:
    names = list(vertices)
    others = [j for j, name in enumerate(names) if fold(name) not in ("x", "y", "z", *WEIGHT_NAMES)]
    unfit = dict.fromkeys(others, "is not x, y or z")
    return join(names, lambda j: vertices[names[j]], unfit, request)
