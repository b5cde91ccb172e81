"""What lowering joins has the bits of its parts."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import same_bits
from traced import Traced, of_rows

from coli.compute.cpu import elementwise, matmul
from coli.compute.cpu.matmul import Matrix
from coli.compute.cpu.thread_pool import thread_pool
from coli.compute.encodings import F32, Q4, Q6, Q8
from coli.compute.graph.ops.experts import gather, top_k
from coli.compute.graph.ops.rowwise import concat, rms_norm, softmax
from coli.compute.graph.standalone import linear
from coli.compute.quant.quantize import quantize

COLUMNS = 100
forms = st.tuples(st.sampled_from([Q4, Q6, Q8, F32]), st.sampled_from([16, 48, 272, 21]))
counts = st.integers(1, 70) | st.just(300)


def inputs(count, *forms):
    thread_pool.use(2)
    random = np.random.default_rng(count)
    x = random.standard_normal((count + 1, COLUMNS), np.float32)
    weights = [(random.standard_normal((rows, COLUMNS), np.float32), encoding) for encoding, rows in forms]
    return x[1:], x[0], *(Matrix(quantize(w, encoding), encoding, *w.shape) for w, encoding in weights)


def normed(x, norm):
    return rms_norm(x, x.graph.constant(norm), 1e-5)


def calls(traced, operation):
    return sum(node.operation is operation for node in traced.tape.nodes)


@settings(max_examples=40)
@given(counts, forms, forms, forms)
@example(1, (Q4, 272), (Q4, 48), (Q6, 48))
@example(300, (Q4, 272), (Q4, 48), (Q6, 48))
def test_normed_products_are_the_norm_and_then_each_matrix(count, a, b, c):
    x, norm, *matrices = inputs(count, a, b, c)

    def products(x):
        h = normed(x, norm)
        return concat(*(linear(x.graph, matrix)(h) for matrix in matrices))

    h = of_rows(lambda x: normed(x, norm), x)
    assert same_bits(of_rows(products, x), np.hstack([matrix(h) for matrix in matrices]))


@pytest.mark.parametrize(("encodings", "jobs"), [((Q4, Q6, Q4), 1), ((Q4, Q4, F32), 2), ((Q4, F32, Q4), 3)])
def test_neighbours_that_take_the_same_quantised_rows_are_one_job(encodings, jobs):
    x, _, *matrices = inputs(1, *((encoding, 21) for encoding in encodings))
    traced = Traced(lambda x: concat(*(linear(x.graph, matrix)(x) for matrix in matrices)), x)
    assert calls(traced, matmul.multiply) == jobs


@settings(max_examples=40)
@given(counts, forms)
def test_an_added_product_is_the_matrix_and_then_the_sum(count, form):
    h, _, matrix = inputs(count, form)
    x = np.full((count, matrix.rows), 0.3, np.float32)
    traced = Traced(lambda x, h: x + linear(h.graph, matrix)(h) * 0.22, x, h)
    assert same_bits(traced.alone(), x + matrix(h) * np.float32(0.22))
    assert calls(traced, elementwise.evaluate) == 1


@settings(max_examples=40)
@given(counts, forms, st.integers(1, 16))
def test_a_router_is_the_norm_the_matrix_and_top_k(count, form, k):
    x, norm, matrix = inputs(count, form)

    def router(x, places):
        ids, values = top_k(linear(x.graph, matrix)(h := normed(x, norm)), k)
        return concat(h, gather(places, ids), softmax(values))

    scores = matrix(h := of_rows(lambda x: normed(x, norm), x))
    ids = np.argsort(-scores, kind="stable")[:, :k]
    shares = of_rows(softmax, np.take_along_axis(scores, ids, 1))
    found = of_rows(router, x, np.indices(scores.shape)[1])
    assert same_bits(found, np.hstack([h, np.float32(ids), shares]))


@pytest.mark.parametrize("steps", [14, 15, 16, 100])
def test_a_formula_too_long_for_one_program_takes_several(steps):
    def chain(x):
        for step in range(steps):
            x = x * 0.75 if step % 2 else 2.5 - x
        return x

    traced = Traced(chain, x := inputs(5)[0])
    assert same_bits(traced.alone(), chain(x))
    assert calls(traced, elementwise.evaluate) == -(-steps // 15)  # each step is a number and a result


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, _: normed(x, np.ones(99)), "doesn't fit the norm"),
        (lambda x, matrix: matrix(x[1:]), "doesn't fit 1 matrices of 100 columns"),
        (lambda x, matrix: top_k(matrix(x), 17), "17 of 16"),
        (lambda x, matrix: x + matrix(x), "broadcast"),
        (lambda x, _: x.reshape(3, -1), "can't take the shape"),
        (lambda x, _: x[::2], "has no step"),
        (lambda x, _: x.astype(np.float16) + 1, "takes float32"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(function, message):
    x, _, matrix = inputs(2, (Q4, 16))
    with pytest.raises(ValueError, match=message):
        Traced(lambda x: function(x, linear(x.graph, matrix)), x)


def test_steps_that_broadcast_along_different_axes_stay_apart():
    x = inputs(5)[0].reshape(5, 4, 5, 5)
    found = of_rows(lambda x, a, b: x * a + b, x, x[:, :, :1, :1], x[:, 0, 0])
    assert same_bits(found, x * x[:, :, :1, :1] + x[:, :1, :1])
