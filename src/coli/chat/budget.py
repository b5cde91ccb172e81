"""A limit on the reasoning: when it is reached, the marker that ends it is the next token."""

from collections.abc import Callable

from coli.chat.stream import AnswerStream
from coli.chat.tokenizer import Tokenizer
from coli.kernels.jit import Floats

Choose = Callable[[Floats, int], int]


def within_budget(
    choose: Choose, budget: int, tokenizer: Tokenizer, prompt: list[int], earlier: list[int]
) -> Choose:
    stream, end = AnswerStream(tokenizer, prompt, earlier), len(prompt) + budget

    def chosen(logits: Floats, position: int) -> int:
        closer = tokenizer.think_end if stream.thinking and position >= end else None
        stream.add(token := choose(logits, position) if closer is None else closer)
        return token

    return chosen
