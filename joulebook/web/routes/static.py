"""The pages' styles and scripts, with plotly.js and Perspective from their wheels. They need no sign-in."""

import gzip
import hashlib
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from fastapi import APIRouter, Request, Response
from msgspec import Struct

from joulebook.web.bodies import RefusalError

router = APIRouter(include_in_schema=False)

_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_IN_WHEELS = (
    ("plotly", "package_data/plotly.min.js"),
    ("perspective", "widget/static/perspective-anywidget.js"),
    ("perspective", "widget/static/perspective-anywidget.css"),
)


class _Asset(Struct, frozen=True):
    gzipped: bytes
    tag: str


# A plain function, so that compressing happens on a thread.
@router.get("/static/{name}")
def static_file(request: Request, name: str) -> Response:
    path = _files().get(name)
    if path is None:
        raise RefusalError(404, "there is no such file.")
    asset = _asset(path)
    # A browser asks each time and is told "unchanged", so an upgrade shows at once.
    headers = {"ETag": asset.tag, "Cache-Control": "no-cache", "Vary": "Accept-Encoding"}
    if asset.tag in request.headers.get("if-none-match", ""):
        return Response(status_code=304, headers=headers)
    if "gzip" not in request.headers.get("accept-encoding", ""):
        return Response(gzip.decompress(asset.gzipped), headers=headers, media_type=_TYPES[path.suffix])
    return Response(asset.gzipped, headers=headers | {"Content-Encoding": "gzip"}, media_type=_TYPES[path.suffix])


@cache
def _files() -> dict[str, Path]:
    paths = list((Path(__file__).parents[1] / "static").iterdir())
    for name, file in _IN_WHEELS:
        package = find_spec(name)  # found without being imported, which is slow
        if package is not None and package.origin is not None:
            paths.append(Path(package.origin).parent / file)
    return {path.name: path for path in paths if path.suffix in _TYPES}


@cache
def _asset(path: Path) -> _Asset:
    content = path.read_bytes()
    return _Asset(gzip.compress(content, 6, mtime=0), f'W/"{hashlib.sha256(content).hexdigest()[:20]}"')
