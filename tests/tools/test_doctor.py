import gc
import json
import re
import shutil
import socket
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from fake_machine import GB, V2, groups, nodes, probe, status
from support import call_coli, copy, edit_json

import coli
from coli.checkpoint.container.integrity import accept
from coli.cli import app, main
from coli.compute import selfcheck
from coli.compute.cpu.isa import Avx2, Generic
from coli.compute.cpu.thread_pool import thread_pool
from coli.memory.drives import Drive
from coli.tools.doctor import CHECKS, cpu, memory, run_checks, storage
from coli.tools.doctor.context import Context
from coli.utils.settings import Settings


@pytest.fixture(autouse=True)
def quick_and_offline(monkeypatch):
    monkeypatch.setattr(storage, "BENCHMARK_SECONDS", 0)
    monkeypatch.setattr(memory, "SWAP_WATCH_SECONDS", 0.001)
    for name in ("getaddrinfo", "socket"):
        monkeypatch.setattr(socket, name, lambda *_, **__: pytest.fail("the doctor used the network"))


def snapshot(*folders):
    paths = [path for folder in folders for path in (folder, *folder.rglob("*")) if path.exists()]
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in paths}


@pytest.fixture
def doctor(tmp_path, capsys):
    """The findings by check. It also sees that the status follows from them, and that no file changes."""

    def call(model, *flags):
        home, watched = tmp_path / "home", [tmp_path, *[model] * (not isinstance(model, str))]
        before = snapshot(*watched)
        code = app(["doctor", "-m", str(model), f"--home={home}", "--json", *flags], standalone_mode=False)
        report = json.loads(capsys.readouterr().out)
        findings = report["findings"]
        assert snapshot(*watched) == before
        assert all((finding["level"] == "ok") == (not finding["fix"]) for finding in findings)
        assert bool(code) == (not report["ok"]) == any(finding["level"] == "failure" for finding in findings)
        report = {}
        for finding in findings:
            line = f"{finding['level']}: {finding['message']} | {finding['fix']}\n"
            report[finding["check"]] = report.get(finding["check"], "") + line
        return report

    return call


def run_check(name, model="no/model", machine=None, **settings):
    context = Context(
        Settings.resolve({"model": model, **settings}, {}), **{"machine": machine} if machine else {}
    )
    return [f"{finding.level}: {finding.message} | {finding.fix}" for finding in CHECKS[name](context)]


def failures(report):
    return [check for check, text in report.items() if "failure: " in text]


def test_a_workers_share_is_checked_as_a_worker_would_use_it(container, doctor, tmp_path, capsys):
    first, second = tmp_path / "first", tmp_path / "second"
    for which, folder in (("1/2", first), ("2/2", second)):
        call_coli(capsys, "share", which, folder, "-m", container)
    report = doctor(second, "--deep")
    assert not failures(report) and f"COLI_MODEL={second}" in report["cluster"]
    assert "dense" not in report["budget"] and "match their checksums" in report["checksums"]
    assert failures(doctor(second, "--cluster=127.0.0.1")) == failures(doctor(first)) == ["cluster"]


def flip_last_byte(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def test_a_good_container(doctor, container):
    report = doctor(container, "--deep")
    assert not failures(report) and set(CHECKS) - set(report) <= {"numa", "huge pages", "mirrors", "cluster"}
    assert all(
        report[check].startswith("ok") for check in ("model", "checksums", "tokenizer", "kernels", "budget")
    )
    assert "match their checksums" in report["checksums"] and "/s in random reads" in report["disk"]


def test_a_model_without_experts_is_sound_but_not_for_a_cluster(doctor, container_of):
    report = doctor(folder := container_of("qwen3_dense"))
    assert not failures(report) and "expert cache" not in str(report)
    with pytest.raises(coli.ColiError, match="has no experts"):  # before it would connect, which fails here
        run_check("cluster", folder, cluster="scheduler.invalid:8786")


def test_each_damaged_file_is_named(doctor, container, tmp_path):
    folder = copy(container, tmp_path)
    flipped = ["dense-001.safetensors", "experts-000.safetensors"]
    for name in flipped:
        flip_last_byte(folder / name)
    assert not failures(doctor(folder))
    (folder / "outer.safetensors").unlink()
    (cut := folder / "experts-001.safetensors").write_bytes(cut.read_bytes()[:-5000])
    report = doctor(folder, "--deep")
    assert failures(report) == ["model", "checksums"] and "disk" in report
    assert "outer.safetensors is missing" in report["model"] and f"{cut} is 5 kB shorter" in report["model"]
    lines = report["checksums"].splitlines()
    assert len(lines) == 2 and all(f"{name} is damaged" in report["checksums"] for name in flipped)
    assert all("| Run `coli convert" in line for line in lines)


@pytest.mark.parametrize(
    ("damage", "check", "words"),
    [
        (
            lambda f: (f / "coli.json").rename(f / "coli.unfinished.json"),
            "model",
            "failure.*unfinished conversion",
        ),
        (
            lambda f: [(f / n).unlink(True) for n in ("coli.json", ".coli.lock")],
            "model",
            "lost its coli.json",
        ),
        (lambda f: (f / "coli.json").write_text("{"), "model", "failure.*not valid JSON"),
        (lambda f: (f / "chat_template.jinja").write_text("hi"), "model", "failure.*fails its checksum"),
        (lambda f: edit_json(f / "config.json", intermediate_size=16), "model", "failure.*doesn't match"),
        (
            lambda f: ((f / "tokenizer.json").write_text("{}"), accept(f)),
            "tokenizer",
            "failure.*not a tokenizer",
        ),
        (lambda f: ((f / "tokenizer.json").unlink(), accept(f)), "tokenizer", "warning.*no tokenizer.json"),
        (
            lambda f: ((f / "chat_template.jinja").write_text("{% if"), accept(f)),
            "tokenizer",
            "warning.*template failed",
        ),
        (shutil.rmtree, "model", "failure: There is no folder"),
    ],
    ids=range(9),
)
def test_other_damage(doctor, container, tmp_path, damage, check, words):
    damage(folder := copy(container, tmp_path))
    report = doctor(folder)
    assert re.search(words, report[check]) and set(failures(report)) <= {check} and "kernels" in report


def test_a_checkpoint_is_not_converted_but_its_copy_is_checked(doctor, checkpoint, tmp_path, monkeypatch):
    report = doctor(checkpoint)
    assert "would first convert it" in report["model"] and not failures(report) and "budget" in report
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
        assert "failure: The conversion needs" in doctor(checkpoint)["home"]
    coli.load(checkpoint, home=tmp_path / "home").close()
    flip_last_byte(next((tmp_path / "home").rglob("outer.safetensors")))
    report = doctor(checkpoint, "--deep")
    assert "runs from its converted copy" in report["model"] and failures(report) == ["checksums"]


def test_a_hub_id_is_looked_up_only_in_the_home(doctor, container, tmp_path):
    assert "`coli run` would first download" in doctor("owner/name")["model"]
    kept = shutil.copytree(container, tmp_path / "home/models/owner--name")
    assert f"ok: {kept} is a container" in doctor("owner/name")["model"]
    (kept / "coli.json").rename(kept / "coli.unfinished.json")
    assert re.match("warning.*resumes", doctor("owner/name")["model"])
    (kept / "snapshot").symlink_to(container)
    assert f"ok: {container} is a container" in doctor("owner/name")["model"]


def test_colibris_container_is_read_through_and_nothing_is_fetched(doctor, glm_container, tmp_path):
    config = Path(shutil.copy(glm_container / "config.json", tmp_path))
    widths = ("hidden_size", "intermediate_size", "moe_intermediate_size", "q_lora_rank", "kv_lora_rank")
    edit_json(config, **dict.fromkeys(widths, 64), v_head_dim=32)  # colibri needs whole groups
    folder = coli.synth(config, tmp_path / "colibri", layout="colibri", progress=coli.Progress()).folder
    edit_json(folder / "config.json", coli_synthetic=False)
    report = doctor(folder, "--deep")
    assert "container of colibri's" in report["model"]
    assert "warning: The weights lack the indexer" in report["model"]
    assert "no checksums" in report["checksums"] and "int4" in report["kernels"] and not failures(report)
    (cut := min(folder.glob("*.safetensors"))).write_bytes(cut.read_bytes()[:-1])
    assert doctor(folder)["model"].count(f"{cut} is 1 B shorter") == 1


def test_mirrors(doctor, container, tmp_path, monkeypatch):
    monkeypatch.setattr("coli.memory.mirrors.opening.MEASURE_SECONDS", 0)
    folder = copy(container, tmp_path)
    report = doctor(container, "--mirror", f"{folder},{tmp_path / 'unplugged'}")["mirrors"]
    assert "100% of the experts" in report and "own drive" in report and "unplugged is absent" in report
    flip_last_byte(folder / "outer.safetensors")
    assert failures(doctor(container, "--mirror", str(folder))) == ["mirrors"]


def test_a_home_that_cannot_be_written(doctor, container, tmp_path):
    (tmp_path / "home").touch()
    assert doctor(container)["home"].startswith("warning") and failures(doctor("owner/name")) == ["home"]


def test_a_check_that_breaks_hides_no_other(monkeypatch):
    monkeypatch.setitem(CHECKS, "model", lambda _: 1 / 0)
    results = dict(run_checks(Context(Settings(model="no/model"))))
    assert results["model"][0].level == "failure" and "ZeroDivisionError" in results["model"][0].message
    assert results["kernels"][0].level == "ok"


def test_memory_under_a_cgroup(container, tmp_path):
    tight = probe(tmp_path, groups(V2, "0::/", {"memory.max": GB // 10}))
    (report,) = run_check("budget", container, tight)
    assert re.match(
        r"failure: A memory budget of 70 MB is too small.*\| Raise the limit in .*memory.max", report
    )
    assert "| Pass --ram" in run_check("budget", container, probe(tmp_path / "roomy"), ram="50MB")[0]
    limit, ignored = run_check("memory", machine=tight, ram="1GB")
    assert "a limit of 100 MB" in limit and re.match("warning.*would be ignored", ignored)
    assert "more than is free" in run_check("memory", machine=probe(tmp_path / "roomy"), ram="50GB")[1]


@pytest.mark.parametrize(("moved", "level"), [(0, "ok"), (GB, "warning")])
def test_only_swapping_that_goes_on_is_a_warning(monkeypatch, moved, level):
    samples = iter(SimpleNamespace(total=8 * GB, used=GB, sin=GB, sout=GB + n) for n in (0, moved))
    monkeypatch.setattr(psutil, "swap_memory", lambda: next(samples))
    assert run_check("swap")[0].startswith(level)


@pytest.mark.parametrize(
    ("check", "files", "settings", "fix"),
    [
        (
            "huge pages",
            {"sys/kernel/mm/transparent_hugepage/enabled": "always madvise [never]"},
            {},
            "madvise",
        ),
        ("threads", groups(V2, "0::/", {"cpu.max": "200000 100000"}), {"threads": 3}, "which gives 2"),
        ("threads", status("0"), {"threads": 2}, "which gives 1"),
        ("numa", nodes("0-7", "8-15", memory="0-1") | status(nodes="0-1"), {"numa": False}, "--no-numa"),
    ],
)
def test_settings_that_cost_speed(tmp_path, check, files, settings, fix):
    assert re.match(rf"warning.*\|.*{fix}", run_check(check, machine=probe(tmp_path, files), **settings)[0])


def test_helpers_that_never_wake_are_noticed(tmp_path, monkeypatch):
    thread_pool.use(3)
    assert max(thread_pool.concurrent_threads() for _ in range(20)) == 3
    idle = type(thread_pool)()
    idle._shared[0] = 2  # two threads, with no helper hired
    monkeypatch.setattr(idle, "use", lambda _threads: None)
    monkeypatch.setattr(cpu, "thread_pool", idle)
    assert "warning: Only 1 of 2 threads" in run_check("threads", machine=probe(tmp_path), threads=2)[0]


@pytest.mark.parametrize(
    ("compiled", "host", "words"),
    [
        (Avx2, Avx2, "ok"),
        (Generic, Generic, "warning.*generic kernels"),
        (Generic, Avx2, "warning.*could run the avx2 kernels.*Unset NUMBA_CPU_NAME"),
        (Avx2, Generic, "failure.*avx2, f16c, fma, which this CPU lacks"),
    ],
)
def test_instruction_sets(monkeypatch, compiled, host, words):
    monkeypatch.setenv("NUMBA_CPU_NAME", "any")
    monkeypatch.setattr(cpu, "NATIVE", compiled)
    monkeypatch.setattr(cpu, "host_features", lambda: host.needs)
    assert re.match(words, run_check("cpu")[0])


def test_every_self_check_runs_and_a_wrong_kernel_fails(monkeypatch):
    def wrong(name, *_):
        raise coli.ColiError(f"{name} is wrong. Use another.")

    names = [name for name in vars(selfcheck) if name.startswith("check_")]
    for name in names:
        monkeypatch.setattr(selfcheck, name, partial(wrong, name))
    assert sorted(run_check("kernels")) == [
        f"failure: {name} is wrong. | Use another." for name in sorted(names)
    ]


@pytest.mark.parametrize("fact", ["in_memory", "network", "from_host", "fuse", "rotational", "usb", None])
def test_slow_mounts(container, monkeypatch, fact):
    monkeypatch.setattr(Drive, "of", lambda _path: Drive("/m", "any", **{fact: True} if fact else {}))
    (report,) = run_check("mount", container)
    assert report.startswith("warning" if fact else "ok")
    assert ("speed of RAM" in run_check("disk", container)[0]) == (fact == "in_memory")


def test_a_slow_drive_matters_only_to_a_model_that_streams(container, monkeypatch):
    monkeypatch.setattr(Drive, "of", lambda _path: Drive())
    monkeypatch.setattr(storage, "read_speed", lambda *_: 1e8)
    assert run_check("disk", container)[0].startswith("ok: 100 MB/s")
    assert run_check("disk", container, expert_cache=0)[0].startswith("warning: 100 MB/s")


def test_the_report_is_aligned_and_printable(container, tmp_path, capsys):
    folder = shutil.copytree(container, tmp_path / "a\x1b[2Jb")
    for name in ("outer", "dense-000"):
        (folder / f"{name}.safetensors").unlink()
    assert app(["doctor", "-m", str(folder)], standalone_mode=False) == 1
    *lines, _, summary = (out := capsys.readouterr().out).splitlines()
    assert "\x1b" not in out and "a\\x1b[2Jb" in out and summary.startswith("2 failures")
    assert [line[:21].split() for line in lines[:3]] == [["failure", "model"]] * 2 + [[]]
    assert lines[2][21:].startswith("Fix: Run `coli convert") and all(re.match(r".{20} \S", s) for s in lines)


@pytest.mark.parametrize(("flag", "code"), [("--ram=1MB", 1), ("--ram=lots", 2)])
def test_exit_statuses(container, monkeypatch, flag, code):
    monkeypatch.setattr(sys, "argv", ["coli", "doctor", "-m", str(container), flag])
    monkeypatch.setattr(gc, "set_threshold", lambda _: None)
    with pytest.raises(SystemExit) as stopped:
        main()
    assert stopped.value.code == code
