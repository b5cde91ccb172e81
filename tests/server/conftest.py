import pytest
import scripted
from serving import Gate, served

import coli


@pytest.fixture(scope="module")
def site(glm_with_tools):
    with served(glm_with_tools) as clients:
        yield clients


@pytest.fixture
def say(site, monkeypatch):
    return lambda *pieces: scripted.say(monkeypatch, site.engine, *pieces)


@pytest.fixture
def gate(site, monkeypatch):
    made = Gate(monkeypatch, site.engine)
    yield made
    made.allow(None)


@pytest.fixture
def prompts(monkeypatch):
    """The tokens of each prompt that reaches an engine."""
    seen, generate = [], coli.Engine.generate

    def noting(engine, prompt, **options):
        answer = generate(engine, prompt, **options)
        seen.append(answer.wording.prompt)
        return answer

    monkeypatch.setattr(coli.Engine, "generate", noting)
    return seen


@pytest.fixture
def prompt_of(site, prompts):
    """The text of the prompt that a request becomes."""

    def rendered(route, body):
        site.post(route, {"max_tokens": 1, "max_output_tokens": 1, **body})
        return site.engine.tokenizer.backend.decode(prompts[-1], skip_special_tokens=False)

    return rendered
