"""Decoding through `coli serve`, while a client reads the page's feed, against `coli run`."""

import argparse
import http.client
import json
import threading
import time
from statistics import median

from common import coli_json, conclude, machine, spread
from served import server

QUESTION = "Tell a long story about a lighthouse keeper."


def request(url: str, path: str, body: dict | None = None) -> http.client.HTTPResponse:
    connection = http.client.HTTPConnection(url.removeprefix("http://"))
    connection.request("POST" if body else "GET", path, body and json.dumps(body))
    return connection.getresponse()


def by_server() -> float:
    """By the client's clock, from the first piece of the answer to the last."""
    body = {"messages": [{"role": "user", "content": QUESTION}], "stream": True}
    with server(*flags) as url:
        feed, maps = request(url, "/live"), []
        threading.Thread(target=lambda: maps.extend(b'"map"' in line for line in feed), daemon=True).start()
        reply = request(url, "/v1/chat/completions", body | {"stream_options": {"include_usage": True}})
        lines = [(time.perf_counter(), line) for line in reply if line.startswith(b"data: {")]
    if sum(maps) < 3:
        raise SystemExit("The feed brought no maps.")
    times = [moment for moment, line in lines if b'"content"' in line]
    return (json.loads(lines[-1][1][6:])["usage"]["completion_tokens"] - 1) / (times[-1] - times[0])


def by_command() -> float:
    return coli_json("run", QUESTION, *flags)["stats"]["decode_tok_s"]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("--tokens", type=int, default=300)
parser.add_argument("--rounds", type=int, default=21)
arguments, others = parser.parse_known_args()
flags = [
    "-m",
    arguments.model,
    f"--max-tokens={arguments.tokens}",
    "--history=off",
    "--no-save-state",
    *others,
]
speeds = {by_command: [], by_server: []}
for number in range(arguments.rounds):
    for way in list(speeds)[:: -1 if number % 2 else 1]:
        speeds[way].append(way())
ratios = [served / run for run, served in zip(*speeds.values(), strict=True)]
print(f"{machine()}\ncoli run: {spread(speeds[by_command])} tok/s\nserved: {spread(speeds[by_server])} tok/s")
conclude({f"served at 95% of the speed or more: {spread(ratios, 2)}": median(ratios) >= 0.95})
