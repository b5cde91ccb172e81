"""A cluster on one machine: what a layer's round trip costs, and four simulated slow disks against one."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np
from common import conclude, machine, spread
from delayed_network import address, namespaces, started
from slow_drive import SlowDrive, throttle

import coli
from coli.compute.cpu.fused_moe import FusedMoe
from coli.engine.cluster.access import write_certificate

# GLM-5.2's width, so its messages, and experts that take no time.
WIDE = {
    "model_type": "olmoe",
    "hidden_size": 6144,
    "intermediate_size": 16,
    "num_attention_heads": 48,
    "num_key_value_heads": 1,
    "num_hidden_layers": 1,
    "num_experts": 16,
    "num_experts_per_tok": 8,
    "norm_topk_prob": False,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_theta": 10000.0, "rope_type": "default"},
    "tie_word_embeddings": False,
    "vocab_size": 1024,
}


def start_cluster(stack: ExitStack, workers: int, tls: bool, delay: float, *flags: str, **variables) -> dict:
    """The settings that use it."""
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    prefixes = namespaces(stack, 1 + workers, delay) if delay else [[]] * (1 + workers)
    hosts = [
        f"{'tls' if tls else 'tcp'}://{address(n) if delay else '127.0.0.1'}" for n in range(1 + workers)
    ]
    common, certificate = ["--no-dashboard", "--dashboard-address=127.0.0.1:0"], folder / "cluster.pem"
    if tls:
        write_certificate(certificate)
        common += [f"--tls-ca-file={certificate}", f"--tls-cert={certificate}"]

    def start(node: int, sign: str, *arguments: object) -> None:
        command, log = (
            [sys.executable, "-m", "dask", *arguments, f"--host={hosts[node]}"],
            folder / f"{node}.log",
        )
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        with log.open("w") as out:
            process = started(stack, *prefixes[node], *command, *common, env=environment, stderr=out)
        while sign not in log.read_text():
            if process.poll() is not None:
                sys.exit(log.read_text())
            time.sleep(0.1)

    start(0, "dashboard at", "scheduler", "--port=0", f"--scheduler-file={folder / 'scheduler.json'}")
    time.sleep(0.5)
    scheduler = json.loads((folder / "scheduler.json").read_text())["address"]
    for node in range(1, 1 + workers):
        start(
            node,
            "Registered to",
            "worker",
            scheduler,
            f"--name={node}",
            "--no-nanny",
            "--memory-limit=0",
            *flags,
        )
    return {"cluster": scheduler, "cluster_cert": certificate if tls else None}


def trip(tls: bool, delay: float) -> None:
    """A whole layer of one token, from `start` to `result`, by how many workers it went to.

    Its round trip is what it takes beyond the same layer on the driver alone.
    """
    random, times = np.random.default_rng(0), defaultdict(list)
    x = random.standard_normal((1, WIDE["hidden_size"]), np.float32)
    with ExitStack() as stack:
        (config := Path(stack.enter_context(tempfile.TemporaryDirectory())) / "config.json").write_text(
            json.dumps(WIDE)
        )
        model = coli.synth(config, config.with_name("model")).folder
        engine = stack.enter_context(
            coli.load(model, history="off", threads=1, **start_cluster(stack, 4, tls, delay))
        )
        engine.cluster.finish_warming()
        shared = engine.runner.model.executor.experts
        for turn in range(5000):
            topk_ids, seconds = random.permutation(WIDE["num_experts"])[None, : 1 + turn % 8], []
            before = engine.runner.cache.traffic.by_node
            for experts in (shared.local, shared):
                began, used = time.perf_counter(), time.process_time()
                moe = FusedMoe.of(experts.layout(0), x, topk_ids, np.ones(topk_ids.shape, np.float32))
                experts.start(0, moe).finish()
                moe.result()
                seconds += [time.perf_counter() - began, time.process_time() - used]
            workers = len((engine.runner.cache.traffic.by_node - before).keys() - {"driver"})
            times[workers].append(1000 * np.array(seconds))
    where = f"{1000 * delay:g} ms each way" if delay else "loopback"
    print(f"rows of {WIDE['hidden_size']:,}, {'TLS' if tls else 'TCP'}, {where}; {machine()}")
    trips = {}
    for workers, values in sorted(times.items()):
        alone, used_alone, whole, used = np.transpose(values)
        trips[workers] = np.median(whole - alone)
        print(
            f"{workers} workers, {len(whole)} layers: a round trip of {trips[workers]:.2f} ms, "
            f"90% within {np.quantile(whole - alone, 0.9):.2f}; "
            f"the driver's CPU has {np.median(used - used_alone):.2f} of it"
        )
    conclude({f"at most 5 ms to {n}": trips[n] <= 5 for n in trips if n and not delay})


def scale(model: str, tls: bool, delay: float, disk: float, ram: str, expert_cache: str | None) -> None:
    own = {"ram": ram, "expert_cache": expert_cache}
    variables = {f"COLI_{name.upper()}": value for name, value in own.items() if value}
    preload = f"--preload={Path(__file__).with_name('slow_drive.py')}"
    speeds, hits, digests = defaultdict(list), defaultdict(list), defaultdict(list)
    with ExitStack() as stack:
        cluster = start_cluster(
            stack, 3, tls, delay, preload, SIMULATED_BYTES_A_SECOND=disk * 1e6, **variables
        )
        throttle({Path("/"): SlowDrive(disk * 1e6)})
        engines = {
            nodes: stack.enter_context(coli.load(model, ctx=1024, history="off", draft=0, **own, **settings))
            for nodes, settings in ((1, {}), (4, cluster))
        }
        sequences = {nodes: stack.enter_context(each.runner.sequence()) for nodes, each in engines.items()}
        print(engines[4].summary)
        for tokens in np.random.default_rng(0).integers(engines[1].vocab_size, size=(7, 8)).tolist():
            for nodes, engine in engines.items():
                before, began = replace(engine.runner.cache.traffic), time.perf_counter()
                digests[nodes] += [
                    hash(engine.runner.next_logits(sequences[nodes], [t]).tobytes()) for t in tokens
                ]
                speeds[nodes].append(len(tokens) / (time.perf_counter() - began))
                traffic = engine.runner.cache.traffic - before
                hits[nodes].append(100 * traffic.hits / (traffic.hits + traffic.misses))
        counts = {node["name"]: node["experts"] for node in engines[4].nodes}
    where = f"across namespaces with {1000 * delay:g} ms each way" if delay else "on loopback"
    print(
        f"synthetic model; simulated disks of {disk:g} MB/s; {'TLS' if tls else 'TCP'} {where}; {machine()}"
    )
    for nodes in engines:  # the first two rounds fill the caches
        print(f"{nodes}: {spread(speeds[nodes][2:], 2)} tok/s, hit rate {spread(hits[nodes][2:], 0)}%")
    print(f"experts by node: {counts}")
    ratios = list(np.divide(speeds[4], speeds[1])[2:])
    conclude(
        {
            f"four nodes decode 2 times as fast as one: {spread(ratios, 2)}": median(ratios) >= 2,
            "the logits are the same": digests[1] == digests[4],
        }
    )


parser = argparse.ArgumentParser(description=__doc__)
commands = parser.add_subparsers(required=True)
for function in (trip, scale):
    command = commands.add_parser(function.__name__)
    command.set_defaults(function=function)
    command.add_argument("--tls", action="store_true")
    command.add_argument("--delay", type=float, default=0, help="ms each way, across namespaces; needs root")
command.add_argument("model", help="a slice of GLM-5.2")
command.add_argument("--disk", type=float, default=200, help="each node's MB/s")
command.add_argument("--ram", default="3GB", help="each node's")
command.add_argument("--expert-cache", help="each node's; 0 shows the disks alone")
arguments = vars(parser.parse_args())
if arguments["delay"] and not os.environ.get("IN_OWN_NAMESPACE"):
    again = ["unshare", "--net", sys.executable, *sys.argv]
    sys.exit(subprocess.run(again, env=os.environ | {"IN_OWN_NAMESPACE": "1"}).returncode)
arguments |= {"delay": arguments["delay"] / 1000, "tls": arguments["tls"] or bool(arguments["delay"])}
arguments.pop("function")(**arguments)
