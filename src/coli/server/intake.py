"""Reading a request's body, within limits."""

import asyncio
import json
import math
import re
from typing import Any, NoReturn

from starlette.requests import Request

from coli.dialects.ask import ApiError
from coli.units import format_size

MAX_BODY_BYTES, MAX_DEPTH, BODY_SECONDS = 16_000_000, 64, 120.0
_ESCAPED_SURROGATE, _SURROGATE = re.compile(r"\\u[dD][89a-fA-F]"), re.compile("[\ud800-\udfff]")


async def read_json(request: Request) -> Any:
    """Whatever its Content-Type says, which is often curl's default."""
    too_large = ApiError(
        f"The body is over the limit of {format_size(MAX_BODY_BYTES)}. Send less.", status=413
    )
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    if (packing := request.headers.get("content-encoding", "identity")) != "identity":
        raise ApiError(f"The body is packed with {packing!r:.40}. Send it uncompressed.", status=415)
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for piece in request.stream():
                body += piece
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise ApiError(
            f"The body took over {BODY_SECONDS:.0f} s to arrive. Send it again.", status=408
        ) from None
    return parsed(bytes(body))


def parsed(body: bytes) -> Any:
    too_deep = ApiError(f"The body is nested more than {MAX_DEPTH} deep. Flatten it.")
    try:
        text = body.decode(json.detect_encoding(body))
        content = json.loads(text, parse_constant=_no_number, parse_float=_finite)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON ({error!s:.100}). Send a JSON object in UTF-8.") from None
    level = [content]
    for _ in range(MAX_DEPTH):
        inside = (
            value.values() if isinstance(value, dict) else value
            for value in level
            if isinstance(value, dict | list)
        )
        level = [value for values in inside for value in values if isinstance(value, dict | list)]
    if level:
        raise too_deep
    if _ESCAPED_SURROGATE.search(
        text
    ):  # JavaScript cuts emoji in half, and the half would stay in the history
        return json.loads(_SURROGATE.sub("\ufffd", json.dumps(content, ensure_ascii=False)))
    return content


def _finite(text: str) -> float:
    return number if math.isfinite(number := float(text)) else _no_number(text)


def _no_number(text: str) -> NoReturn:
    raise ValueError(f"{text:.20} is no finite number")
