"""GLM's MTP head: against transformers' modules, and as one more layer of the memory hierarchy."""

import json
import shutil
from dataclasses import replace
from itertools import islice

import colibri_files
import drafting
import numpy as np
import pytest
import safetensors.torch
import tiny
import torch
import transformers
from support import Notices, call_coli, edit_json, error_in_range, random_tokens, same_bits
from transformers.masking_utils import create_compression_mask

import coli
from coli.memory.learning.history import History
from coli.memory.learning.traces import read_trace
from coli.memory.plan import BudgetTooSmall, make_plan
from coli.models.batch import Sequence
from coli.tools.doctor.context import Context
from coli.utils.settings import Settings

LAYERS, EXPERTS, CHOSEN = 5, 7, 3
TOKENS = random_tokens(151)  # far beyond index_topk, in three pages


class Reference:
    """One of transformers' decoder layers with a cache of its own, between the joint and the last norm."""

    def __init__(self, source, **changes):
        saved = safetensors.torch.load_file(source / "model.safetensors")
        prefix, self.main = f"model.layers.{LAYERS}.", tiny.model("glm")
        self.own = own = {n.removeprefix(prefix): t for n, t in saved.items() if n.startswith(prefix)}
        self.holder = tiny.model("glm", num_hidden_layers=1, first_k_dense_replace=0, **changes).model

        def stacked(name):
            return torch.stack([own[f"mlp.experts.{n}.{name}_proj.weight"] for n in range(EXPERTS)])

        state = own | {
            "mlp.experts.gate_up_proj": torch.cat([stacked("gate"), stacked("up")], dim=1),
            "mlp.experts.down_proj": stacked("down"),
        }
        (self.layer,) = self.holder.layers
        assert not self.layer.load_state_dict(state, strict=False).missing_keys

    def norm(self, x, name):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], self.own[f"{name}.weight"], 1e-5)

    @torch.no_grad()
    def step(self, hidden, following):
        config, cache = self.holder.config, self.cache
        positions = cache.get_seq_length() + torch.arange(len(following))[None]
        embedded = self.main.model.embed_tokens(torch.tensor([following])) * (positions > 0)[..., None]
        halves = self.norm(embedded, "enorm"), self.norm(hidden, "hnorm")
        x = torch.cat(halves, dim=-1) @ self.own["eh_proj.weight"].T
        mask = create_compression_mask(config=config, inputs_embeds=x, attention_mask=None, cache=cache)
        x, _ = self.layer(x, mask, positions, cache, True, self.holder.rotary_emb(x, positions))
        return self.norm(x, "shared_head.norm")

    @torch.no_grad()
    def logits(self, tokens, chained=()):
        """At each position but the last, and then for each token of a chain of drafts."""
        self.cache = transformers.DynamicCache(config=self.holder.config)
        steps = [self.step(self.main.model(torch.tensor([tokens[:-1]])).last_hidden_state, tokens[1:])]
        for token in chained:
            steps.append(self.step(steps[-1][:, -1:], [token]))
        return self.main.lm_head(torch.cat(steps, dim=1))[0].numpy()


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return drafting.save(tiny.model("glm"), tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def exact(source, tmp_path_factory):
    return coli.convert(source, tmp_path_factory.mktemp("exact"), experts="f32", dense="f32").folder


@pytest.fixture(scope="module")
def guessable(tmp_path_factory):
    return coli.convert(drafting.glm(tmp_path_factory.mktemp("source")), tmp_path_factory.mktemp("q4")).folder


@pytest.fixture(scope="module")
def reference(source):
    return Reference(source)


def fed(engine, tokens):
    """A new sequence with all but the last of the tokens, and its hidden rows."""
    sequence = Sequence(engine.runner.pool)
    return sequence, engine.runner.forward([(sequence, tokens[:-1])])


def run(engine, name, spans, hidden, following):
    """One of the head's graphs. A span is a sequence, its first position, and how many tokens it takes."""
    tokens = iter(map(int, following))
    spans = [(sequence, start, list(islice(tokens, count))) for sequence, start, count in spans]
    with engine.runner.memory.serving(len(following), timed=False):
        return engine.runner.model.run(name, spans, hidden)


def drafted_logits(engine, tokens):
    sequence, hidden = fed(engine, tokens)
    drafted = run(engine, "draft", [(sequence, 0, len(hidden))], hidden, tokens[1:])
    sequence.release()
    return engine.runner.model.logits(drafted)


def test_a_whole_sequence_and_the_same_bits_a_token_at_a_time(exact, reference):
    with coli.load(exact) as engine:
        whole = drafted_logits(engine, TOKENS)
        engine.runner.pool.memory[:] = 0
        sequence, hidden = fed(engine, TOKENS)
        steps = [
            run(engine, "draft", [(sequence, t, 1)], hidden[t : t + 1], TOKENS[t + 1 : t + 2])
            for t in range(len(hidden))
        ]
        assert same_bits(engine.runner.model.logits(np.concatenate(steps)), whole)
        assert sequence.tokens == TOKENS[:-1]
    assert error_in_range(whole, reference.logits(TOKENS)) < 1e-4


def test_chains_of_several_sequences_after_noted_prompts_and_rejected_drafts(exact, reference):
    """One starts at position 0, one crosses index_topk, and one a page's end."""
    prompts = [random_tokens(length, seed=length) for length in (2, 19, 64, 151)]
    chains = np.array([random_tokens(4, seed=seed) for seed in range(len(prompts))])
    with coli.load(exact) as engine:
        runner = engine.runner
        sequences, hiddens = zip(*(fed(engine, prompt) for prompt in prompts), strict=True)
        for sequence in sequences:
            sequence.pages.append(runner.pool.take())
        spans = [(sequence, 0, len(sequence.tokens)) for sequence in sequences]
        following = [token for prompt in prompts for token in prompt[1:]]
        run(engine, "write KV", spans, np.concatenate(hiddens), following)
        assert not any(runner.cache.policies[LAYERS].take_usage())

        def chained(chains):
            hidden, logits = np.array([rows[-1] for rows in hiddens]), []
            for step, tokens in enumerate([[prompt[-1] for prompt in prompts], *chains.T]):
                spans = [(sequence, len(sequence.tokens) - 1 + step, 1) for sequence in sequences]
                logits.append(runner.model.logits(hidden := run(engine, "draft", spans, hidden, tokens)))
            return np.stack(logits, axis=1)

        chained(chains[::-1])
        for prompt, chain, logits in zip(prompts, chains.tolist(), chained(chains), strict=True):
            assert error_in_range(logits, reference.logits(prompt, chain)[-5:]) < 1e-4


def test_the_main_logits_keep_their_bits_whatever_the_mtp_head_is_given(guessable):
    with coli.load(guessable, draft=0) as engine:
        expected, page = engine.logits(TOKENS[:90]), engine.plan.needs.page
    with coli.load(guessable, draft=1) as engine:
        assert engine.plan.needs.page == page + 64 * 2 * (36 + 8 + 12)
        sequence, hidden = fed(engine, TOKENS[:71])
        assert np.isfinite(run(engine, "draft", [(sequence, 100, 1)], hidden[:1], [5])).all()  # after zeros
        run(engine, "write KV", [(sequence, 0, 128)], np.full((128, 72), np.nan, "f"), TOKENS[:128])
        assert np.isnan(run(engine, "draft", [(sequence, 70, 1)], hidden[:1], [5])).all()
        later = engine.runner.forward([(sequence, TOKENS[70:90])])
        assert same_bits(engine.runner.logits(later), expected[70:])


def colibris(source, folder, bits):
    """It lacks the MTP head's indexer, and its tensors stay floats unless `bits` names them."""
    tensors = safetensors.torch.load_file(source / "model.safetensors")
    stored = {name: t for name, t in tensors.items() if f"{LAYERS}.self_attn.indexer" not in name}
    for name in [name for name in stored if stored[name].ndim > 1 and bits(name)]:
        stored[name], stored[f"{name}.qs"], _ = colibri_files.pack(stored[name], bits(name))
    edit_json(colibri_files.write(stored, source, folder) / "config.json", coli_synthetic=True)  # no fetching
    return folder


def test_without_its_indexer_it_attends_to_all_keys(source, tmp_path):
    reference = Reference(source, index_topk=1024)
    with coli.load(colibris(source, tmp_path / "model", lambda name: 8 * ("lm_head" in name))) as engine:
        sequence, hidden = fed(engine, TOKENS)
        drafted = run(engine, "draft", [(sequence, 0, len(hidden))], hidden, TOKENS[1:])
    logits = drafted @ reference.main.lm_head.weight.numpy(force=True).T
    assert error_in_range(logits, reference.logits(TOKENS)) < 1e-4


@pytest.mark.parametrize(("part", "bits", "on_request"), [("eh_proj", 4, True), ("experts.3.up", 8, False)])
def test_a_coarse_one_is_loaded_only_on_request_and_a_mixed_one_never(
    source, tmp_path, part, bits, on_request
):
    folder = colibris(
        source, tmp_path / "model", lambda name: bits * (f".{LAYERS}." in name and part in name)
    )
    for draft, loaded in [(None, False), (2, on_request)]:
        with coli.load(folder, draft=draft) as engine:
            assert engine.runner.model.drafts == loaded


def test_the_guessable_model_is_drafted_right_often_but_not_always(guessable):
    with coli.load(guessable, draft=0) as engine:
        tokens = [7, *list(engine.generate([7], max_tokens=120, temperature=0))[-1].tokens]
    with coli.load(guessable) as engine:
        guesses = drafted_logits(engine, tokens).argmax(axis=1)
    assert 0.55 < np.mean(guesses[:-1] == tokens[2:]) < 0.9 and len(set(tokens)) > 60


@pytest.mark.parametrize("cached", [0, 0.3])
def test_placement_changes_no_draft_and_other_passes_read_nothing_of_it(guessable, monkeypatch, cached):
    def squeezed(needs, _budget, cache, _ctx, _slots):
        experts = sum(count * size for count, size in needs.experts)
        roomy = make_plan(
            replace(needs, runtime=0, ubatch_row=0, row=max(needs.layers) // 100, embedding=0),
            10**12,
            cache,
            448,
        )
        lacking = (1 - cached) * experts + (0 if cached else max(needs.layers))
        return replace(roomy, budget_bytes=int(roomy.bytes_in_use() - lacking))

    with coli.load(guessable, history="off") as engine:
        expected = drafted_logits(engine, TOKENS)
    monkeypatch.setattr("coli.engine.loader.planner.make_plan", squeezed)
    with coli.load(guessable, draft=1, prefetch=True, history="off") as engine:
        assert bool(engine.plan.streamed_bytes) != bool(cached) == (0 < engine.plan.quotas[LAYERS] < EXPERTS)
        reads, files = engine.runner.memory.reads, set()
        monkeypatch.setattr(
            reads, "submit", lambda what, *a, real=reads.submit: files.add(what.path.stem) or real(what, *a)
        )
        for token in TOKENS[:10]:
            engine.logits([token])
        assert "experts-004" in files and not files & {"draft-dense", "draft-experts"}
        assert same_bits(drafted_logits(engine, TOKENS), expected)
        assert "draft-experts" in files and "draft-dense" not in files


@pytest.mark.parametrize(
    ("draft", "slots", "loaded"), [(None, 4, True), (None, 3, False), (2, 0, True), (0, 28, False)]
)
def test_a_run_the_plan_and_the_doctor_agree_on_loading_it(
    guessable, capsys, monkeypatch, draft, slots, loaded
):
    """Four slots are the first to hold an eighth of the 28 experts."""
    monkeypatch.setattr("coli.compute.speeds.TRIAL_SECONDS", 0)
    monkeypatch.setattr("coli.compute.speeds.STREAMED_BYTES", 0)
    monkeypatch.setattr("coli.compute.speeds._COLUMNS", 64)
    cache = slots * (guessable / "experts-001.safetensors").stat().st_size // EXPERTS
    monkeypatch.setenv("COLI_DRAFT", "" if draft is None else str(draft))
    with coli.load(guessable, expert_cache=cache) as engine:
        assert engine.runner.model.drafts == loaded == ("MTP head" in str(engine.plan))
    options = "--expert-cache", f"{cache}B", "--disk-speed", "1GB", "--json"
    figures = json.loads(call_coli(capsys, "plan", guessable, *options).out)
    assert (figures["draft_layer"], figures["expert_count"]) == (loaded, EXPERTS * (4 + loaded))
    assert figures["dense_bytes"] == engine.plan.dense_bytes
    assert (
        Context(Settings(model=str(guessable), expert_cache=cache, draft=draft)).plan.quotas
        == engine.plan.quotas
    )


def test_a_budget_without_room_for_it_refuses_only_who_asked_for_drafts(guessable, monkeypatch):
    monkeypatch.setattr(
        "coli.engine.loader.planner.make_plan",
        lambda needs, *_: make_plan(needs, 10**6 if needs.drafts else 10**9),
    )
    with coli.load(guessable) as engine:
        assert not engine.runner.model.drafts
    with pytest.raises(BudgetTooSmall, match="or lower --draft"):
        coli.load(guessable, draft=2)


def test_a_model_without_one_takes_the_setting(glm_container):
    with coli.load(glm_container, draft=3) as engine:
        assert not engine.runner.model.drafts


def test_its_history_outlasts_runs_without_it(guessable, tmp_path):
    def counts_after(draft, use):
        with coli.load(guessable, home=tmp_path, draft=draft, progress=notices) as engine:
            use(engine, TOKENS[:11])
        saved = json.loads(next(tmp_path.glob("history-v1/*.json")).read_text())
        return round(sum(saved["usage"][1]) / CHOSEN), round(sum(saved["draft"]) / CHOSEN)

    notices = Notices()
    assert counts_after(0, fed) == (10, 0)
    assert counts_after(1, drafted_logits) == (20, 10)
    assert counts_after(0, fed) == (30, 10)
    assert not notices.said


def test_a_history_is_shared_with_copies_that_lack_it(tmp_path):
    def start(draft_experts):
        return History.open(tmp_path, "model", [0, 2], "learn", None, tmp_path, notices, draft_experts)

    notices = Notices()
    (tmp_path / ".coli_usage").write_text("1 0 4\n2 1 3")
    start(2).save([[], [0, 1], [1, 0]])
    start(0).save([[], [0, 1]])
    assert [np.round(layer).tolist() for layer in start(2).usage] == [[], [4, 2], [1, 3]]
    assert len(start(0).usage) == 2 and not notices.said

    (tmp_path / ".coli_usage").unlink()
    start(0).path.write_text('{"format": 1, "imported": [], "usage": [[], [1, 2]]}')
    assert start(2).usage == [[], [1, 2], [0, 0]] and not notices.said
    for damaged in ("[1]", "[1, -1]", "7"):
        start(0).path.write_text(
            f'{{"format": 1, "imported": [], "usage": [[], [1, 2]], "draft": {damaged}}}'
        )
        notices = Notices()
        assert start(2).usage == [[], [0, 0], [0, 0]] and "damaged" in notices


def test_a_trace_has_its_steps_and_goes_with_traces_that_lack_it(guessable, tmp_path, capsys):
    plain, drafted, joined = tmp_path / "plain", tmp_path / "drafted", tmp_path / "joined"
    with coli.load(guessable, trace=plain, draft=0) as engine:
        fed(engine, TOKENS[:11])
    with coli.load(guessable, trace=drafted) as engine:
        drafted_logits(engine, TOKENS[:11])
        assert len(drafted.read_text().splitlines()) == 3
    assert json.loads(plain.read_text().splitlines()[0]) == {"coli_trace": 1, "experts": [0] + [EXPERTS] * 4}
    for one, other in [(plain, drafted), (drafted, plain)]:
        joined.write_text(one.read_text() + other.read_text())
        assert list(map(sum, read_trace(joined, Notices()).usage())) == [0] + [60] * 4 + [30]
        assert "Belady" in call_coli(capsys, "replay", one, "--history-trace", other).out

    joined.write_text(drafted.read_text().replace(f'"draft":{EXPERTS}', '"draft":"many"'))
    with pytest.raises(coli.ColiError, match="damaged header"):
        read_trace(joined, Notices())


def test_a_mirror_changes_no_draft(guessable, tmp_path, capsys):
    with coli.load(guessable) as engine:
        expected = drafted_logits(engine, TOKENS[:11])
    call_coli(capsys, "mirror", tmp_path / "staged", "-m", guessable, "--disk", "10MB")
    for mirror in (tmp_path / "staged", shutil.copytree(guessable, tmp_path / "copy")):
        with coli.load(guessable, mirror=mirror, disk_weights="1,9") as engine:
            assert same_bits(drafted_logits(engine, TOKENS[:11]), expected)


def test_its_steps_are_not_timed_for_prefetch(guessable, monkeypatch):
    with coli.load(guessable) as engine:
        monkeypatch.setattr(engine.runner.memory.prefetcher, "record", (timings := []).append)
        drafted_logits(engine, TOKENS[:2])
    assert len(timings) == 1


def test_copied_pages_hold_all_that_drafts_need(guessable):
    """A whole page is shared and the next is copied. The last kept row was noted for another successor."""
    other = TOKENS[:70] + random_tokens(9, seed=1)
    with coli.load(guessable) as engine:
        runner, expected = engine.runner, drafted_logits(engine, other)
        pages = runner.pool.memory[: 5 * runner.pool.page_bytes].reshape(5, -1)
        pages[:] = 0
        first, hidden = fed(engine, TOKENS)
        run(engine, "write KV", [(first, 0, len(hidden))], hidden, TOKENS[1:])
        before = pages[first.pages]

        def continued(kept):
            second = Sequence(runner.pool)
            second.tokens, second.pages = other[:kept], [first.pages[0], runner.pool.take()]
            pages[second.pages[1]] = pages[first.pages[1]]
            hidden = runner.forward([(second, other[kept:-1])])
            drafted = run(engine, "draft", [(second, kept, len(hidden))], hidden, other[kept + 1 :])
            return runner.model.logits(drafted)

        assert same_bits(continued(69), expected[69:])
        assert not same_bits(continued(70), expected[70:])
        assert np.array_equal(pages[first.pages], before)
