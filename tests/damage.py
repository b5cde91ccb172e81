"""Damaging a model's files, and making an engine read them."""

import os
import shutil
from dataclasses import replace

from support import edit_json

import coli
from coli.memory.plan import make_plan


def flip(path, at, bit=0, keep_date=False):
    """In place, so that an open file sees it. A second flip undoes the first."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(at % before.st_size)
        (byte,) = file.read(1)
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1 << bit]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + (0 if keep_date else 10**9)))


def records_of(store):
    return [store.stored(record) for layer in store.layout.experts for record in layer]


def stream_everything(monkeypatch):
    """Engines then hold no expert, not the embedding, and only some dense layers."""

    def plan(needs, _budget, _cache, _ctx, _slots):
        needs = replace(needs, runtime=0, ubatch_row=0, row=max(needs.layers) // 100, embedding=0)
        roomy = replace(make_plan(needs, 10**12, 0, 128), staging_slots=3)
        return replace(roomy, budget_bytes=roomy.bytes_in_use() - 2 * max(needs.layers))

    monkeypatch.setattr("coli.engine.loader.planner.make_plan", plan)


def colibri_folder(glm_container, parent):
    config = parent / "config.json"
    shutil.copy(glm_container / "config.json", config)
    widths = ["hidden_size", "intermediate_size", "moe_intermediate_size", "q_lora_rank", "kv_lora_rank"]
    edit_json(config, **dict.fromkeys([*widths, "v_head_dim"], 64))  # colibri needs whole groups
    return coli.synth(config, parent / "colibri", layout="colibri", progress=coli.Progress()).folder
