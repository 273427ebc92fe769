"""The chat page's files."""

from collections.abc import Iterator
from importlib import resources
from importlib.resources.abc import Traversable

import xxhash
from fastapi import APIRouter, HTTPException, Request, Response

from outrider.checks import shown

_TYPES = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "svg": "image/svg+xml",
    "txt": "text/plain",
    "woff2": "font/woff2",
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; font-src 'self'; img-src 'self' data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types worker"
    ),
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # or a link in an answer would be looked up before anyone clicks it
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def add_page(router: APIRouter) -> None:
    files = dict(_read(resources.files(__package__) / "page", ""))

    @router.get("/page/{name:path}", include_in_schema=False)
    async def asset(name: str, request: Request) -> Response:
        if name not in files:
            raise HTTPException(404, f"There is no file {shown(name)}.")
        headers = _HEADERS | {"ETag": f'"{xxhash.xxh3_64_hexdigest(files[name])}"'}
        if request.headers.get("if-none-match") == headers["ETag"]:
            return Response(status_code=304, headers=headers)
        return Response(files[name], headers=headers, media_type=_TYPES.get(name.rpartition(".")[2]))

    @router.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    async def page(request: Request) -> Response:
        return await asset("index.html", request)


def _read(folder: Traversable, prefix: str) -> Iterator[tuple[str, bytes]]:
    for entry in folder.iterdir():
        if entry.is_dir():
            yield from _read(entry, f"{prefix}{entry.name}/")
        else:
            yield prefix + entry.name, entry.read_bytes()
