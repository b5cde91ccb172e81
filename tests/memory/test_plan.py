import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coli import ColiError
from coli.memory.plan import BudgetTooSmall, Needs, make_plan
from coli.units import parse_size

models = st.builds(
    Needs,
    runtime=st.integers(10**8, 10**9),
    dense=st.integers(10**4, 10**10),
    experts=st.builds(
        lambda dense, sparse, count, size: [(0, 0)] * dense + [(count, size)] * sparse,
        *(st.integers(0, 3), st.integers(1, 40), st.integers(1, 64), st.integers(4096, 2 * 10**7)),
    ),
    page=st.integers(10**3, 10**7),
    row=st.integers(10**3, 10**6),
    longest=st.integers(1, 10**6),
)
GRANITE = Needs(2 * 10**8, 133 * 10**6, [(32, 835_584)] * 24, 3_145_728, 80_000, 131_072)


@given(models, st.integers(0, 10**11), st.none() | st.integers(0, 10**10), st.none() | st.integers(1, 10**5))
def test_a_plan_fits_its_budget_or_names_one_that_would_do(needs, budget, cache, ctx):
    ctx = ctx and min(ctx, needs.longest)
    try:
        plan = make_plan(needs, budget, cache, ctx)
    except BudgetTooSmall as error:
        assert error.floor > budget
        budget = parse_size(re.search(r"--ram (\S+)", str(error))[1])
        plan = make_plan(needs, budget, cache, ctx)
    assert plan.total_bytes <= budget
    assert cache is None or plan.expert_cache_bytes <= cache
    assert plan.ctx == (ctx or plan.ctx) <= needs.longest and plan.state_bytes >= plan.ctx / 64 * needs.page
    assert plan.staging_slots >= 2 and plan.block_rows >= 1
    sparse = [quota for quota, (count, _) in zip(plan.quotas, needs.experts, strict=True) if count]
    assert sum(sparse) == sum(plan.quotas) <= plan.experts and max(sparse) - min(sparse) <= 1


def test_plenty_of_memory_holds_every_expert_and_the_default_context():
    plan = make_plan(GRANITE, 20 * 10**9)
    assert (sum(plan.quotas), plan.ctx) == (768, 32_768)


def test_the_context_gives_way_before_the_cache_does():
    plan = make_plan(GRANITE, 15 * 10**8)
    assert sum(plan.quotas) == 768 and 4096 < plan.ctx < 32_768


def test_the_refusal_names_the_users_own_choices():
    with pytest.raises(BudgetTooSmall, match=r"lower --expert-cache \(500 MB\) or --ctx \(1.61 GB\)"):
        make_plan(GRANITE, 10**9, 5 * 10**8, 32_768)
    with pytest.raises(ColiError, match="Use 131072 or less"):
        make_plan(GRANITE, 10**12, ctx=200_000)
