"""What a tape says of itself, against arithmetic on the shapes."""

import numpy as np
import pytest

from coli.compute.cpu import attention as attention_kernel
from coli.compute.cpu import elementwise, history
from coli.compute.cpu.activations import swiglu
from coli.compute.encodings import F32, Q4
from coli.compute.graph import lowering
from coli.compute.graph.builder import Graph
from coli.compute.graph.execution import Execution
from coli.compute.graph.lowering import lower
from coli.compute.graph.ops import control, recurrent
from coli.compute.graph.ops.attention import Window, attention, cached, latent_attention, select
from coli.compute.graph.ops.experts import ExpertLayer, Routed, expect, top_k
from coli.compute.graph.ops.matrices import Linear
from coli.compute.graph.ops.rowwise import concat, rms_norm, softmax
from coli.compute.graph.ops.streams import blend
from coli.compute.graph.state import StateLayout

EXPERTS = 5
TOKENS = np.array([1.0, 50, 1000])


def tape_of(function, *shape, **state):
    graph = Graph(StateLayout(**state))
    return lower(graph, function(graph.input(*shape)))


def chain(x, steps):
    for _ in range(steps):
        x = softmax(x)
    return x


@pytest.mark.parametrize("steps", [2, 40])
def test_a_chain_works_in_one_place(steps):
    assert tape_of(lambda x: chain(x, steps), 100).sizes == (0, 448, 0, 0, 512)  # 400 bytes, in lines of 64


def test_values_that_are_needed_together_add_up_and_later_ones_take_their_place():
    def twice(x):
        for _ in range(2):
            x = blend([softmax(x) for _ in range(16)], x)
        return x

    assert tape_of(twice, 16).sizes.ubatch_row == (16 + 1) * 16 * 4


@pytest.mark.parametrize("layers", [2, 30])
def test_only_the_residual_lasts_between_layers(layers):
    def model(x):
        for layer in range(layers):
            x = x + softmax(rms_norm(x, 64, 1e-5))
            control.end_layer(x.graph, layer + 1)
        return softmax(x)

    sizes = tape_of(model, 64).sizes
    assert sizes == (0, 256, 256, 256, 512)
    assert [sizes.total(rows) for rows in (1, 512, 2000)] == [512, 512 * 512, 256 * (512 + 2000)]


@pytest.mark.parametrize(
    ("width", "together", "rows"), [(50_000, 1, 320), (10**6, 1, 64), (16, 5, 510), (10**6, 70, 70)]
)
def test_a_micro_batch_keeps_to_its_memory_and_parts_no_rows_that_go_together(width, together, rows):
    assert lowering.MOST_UBATCH_BYTES == 50_000 * 4 * 320
    graph = Graph(together=together)
    assert lower(graph, chain(graph.input(width), 2)).sizes.ubatch_rows == rows


def test_an_arena_or_inputs_that_do_not_fit_are_refused():
    tape, x = tape_of(lambda x: chain(x, 2), 16), np.zeros((3, 16), np.float32)
    with pytest.raises(ValueError, match="3 rows don't fit an arena of 191 bytes"):
        Execution(tape, np.empty(191, np.uint8), None, [x])
    for given in (x[:, 1:].copy(), x.astype(float), np.asfortranarray(x)):
        with pytest.raises(ValueError, match="is not 3 contiguous rows"):
            Execution(tape, np.empty(192, np.uint8), None, [given])


@pytest.mark.parametrize("value_bytes", [2, 4])
def test_the_costs_of_attention(value_bytes):
    def layers(x):
        return concat(*(attention(str(n), x[:8], x[8:10], x[10:], window=n or None) for n in (0, 100)))

    tape, token = tape_of(layers, 12, 64, value_bytes=value_bytes, draft_tokens=30), 2 * 2 * 64 * value_bytes
    keys = TOKENS + np.minimum(TOKENS, 100)
    assert tape.graph.state.page_bytes == 64 * token
    assert (
        tape.graph.state.recurrent_bytes == (3 + 1) * 64 * token
    )  # for 130 tokens, and the page being written
    assert tape.attention_products(TOKENS).tolist() == (keys * 8 * (64 + 64)).tolist()
    assert tape.attention_bytes(TOKENS).tolist() == (keys * token).tolist()
    assert tape.operations == {attention_kernel.attend, elementwise.evaluate, history.catch_up}


def test_the_costs_of_sparse_latent_attention():
    def layer(x):
        selection = select(cached("index", x[0, :16], 4), 20, lambda: (x[:3, :16], x[1, :3]))
        return latent_attention(
            x, 1, cached("entries", x[0], 4), selection, values=24, window=Window("w", x[1], 8)
        )

    tape = tape_of(layer, 5, 32, value_bytes=2, draft_tokens=2)
    rated, attended = np.array([0, 0, 250]), np.array([1 + 1 / 4, 8 + 50 / 4, 8 + 20])
    assert tape.graph.state.page_bytes == 64 // 4 * (16 + 32) * 2
    assert tape.graph.state.recurrent_bytes == (8 + 2) * 32 * 2
    assert tape.attention_products(TOKENS).tolist() == (rated * 3 * 16 + attended * 5 * (32 + 24)).tolist()
    assert tape.attention_bytes(TOKENS).tolist() == (2 * (rated * 16 + attended * 32)).tolist()


def test_the_costs_of_recurrent_state_do_not_grow():
    def layer(x):
        x = recurrent.convolve("conv", x, x.graph.constant(np.ones((112, 1, 4))))
        return recurrent.delta_rule("rule", *x[:96].reshape(3, 2, 16), x[96:98], x[98:100])

    tape, matrices = (
        tape_of(layer, 112, draft_tokens=8),
        64 + 2 * 16 * 16 * 4,
    )  # after a line for their length
    assert tape.graph.state.page_bytes == 0
    assert tape.graph.state.recurrent_bytes == (3 + 8) * 112 * 4 + (7 + 8) * 66 * 4 + 8 + matrices
    assert tape.attention_bytes(TOKENS).tolist() == [matrices] * 3
    assert tape.attention_products(TOKENS).tolist() == [3 * 2 * 16 * 16] * 3


def test_matrices_and_experts_are_listed_for_each_use_unless_they_may_be_skipped():
    layers = [ExpertLayer(n, EXPERTS, 8, (F32,) * 3, swiglu()) for n in range(2)]

    def model(x):
        def product(key, x, rows=16):
            return Linear(x.graph, key, Q4, 1, rows, 16)(x)

        x = product("q", x) + product("k", x)
        with control.if_prefetching(x.graph, 1):
            expect(layers[1], top_k(product("predicted", x, EXPERTS), 2)[0])
        select(cached("", x), 4, lambda: (product("indexer", x)[None], x[:1]))
        for k, layer in enumerate(layers, 1):
            x = Routed(layer, x, *top_k(product("router", x, EXPERTS), k)).result()
        return product("q", x)

    tape = tape_of(model, 16)
    assert [matrix.key for matrix in tape.matrices] == ["q", "k", "router", "router", "q"]
    assert tape.experts == [(layers[0], 1), (layers[1], 2)] and tape.narrowed == layers[1]


def begun(x, layer=0):
    return Routed(ExpertLayer(layer, EXPERTS, 8, (F32,) * 3, swiglu()), x, *top_k(x[:EXPERTS], 2))


def test_no_rows_are_dropped_before_a_step_that_later_tokens_depend_on():
    def model(x):
        return recurrent.previous("", begun(x).result())

    assert tape_of(model, 16).narrowed is None


def experts_beside_others(x):
    return sum(routed.result() for routed in [begun(x), begun(x, 1)])


def experts_over_a_pause(x):
    routed = begun(x)
    control.end_layer(x.graph, 1)
    return routed.result()


def experts_without_a_result(x):
    begun(x)
    return x


def experts_with_two_results(x):
    return (routed := begun(x)).result() + routed.result()


@pytest.mark.parametrize(
    "model", [experts_beside_others, experts_over_a_pause, experts_without_a_result, experts_with_two_results]
)
def test_experts_that_the_cache_could_not_serve_are_refused(model):
    """Such a tape would run as long as it only hits, and no other runs in between."""
    with pytest.raises(ValueError, match="layer 0's experts need their result taken once"):
        tape_of(model, 16)


def test_state_that_only_some_passes_would_write_is_refused():
    def model(x):
        with control.if_prefetching(x.graph, 1):
            scores = recurrent.previous("router", x[:EXPERTS])
            expect(ExpertLayer(1, EXPERTS, 8, (F32,) * 3, swiglu()), top_k(scores, 2)[0])
        return x

    with pytest.raises(ValueError, match="history_remember keeps state"):
        tape_of(model, 16)
