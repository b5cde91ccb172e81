"""An answer as its reader sees it: tokens become events, and a stop string ends it."""

import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace

from coli.chat.stops import StopStrings
from coli.chat.stream import AnswerStream
from coli.chat.tokenizer import Tokenizer
from coli.decoding.batcher import Batcher
from coli.decoding.events import Done, Event, Reasoning, Text
from coli.decoding.generation import Generation
from coli.decoding.jobs import drained
from coli.decoding.logprobs import Logprob


class Answer(Iterator[Event]):
    """It joins the batch when it is first read, and leaves when it ends, is closed or is dropped."""

    def __init__(
        self,
        batcher: Batcher,
        job: Generation,
        tokenizer: Tokenizer,
        stop: str | Sequence[str] | None,
        earlier: list[int],
        synthetic: bool,
    ) -> None:
        """`earlier` are the job's last tokens, which belong to an answer that was cut off."""
        self.job, self._batcher, self._prompt = job, batcher, job.tokens[: job.prompt_length - len(earlier)]
        self._stream = stream = AnswerStream(tokenizer, self._prompt, earlier)
        self._stops = StopStrings(stop, stream.answer)
        self._tokens, self._earlier, self._synthetic = list(earlier), len(earlier), synthetic
        self._logprobs: list[Logprob] = []
        self._given_logprobs, self._said = 0, len(stream.answer)  # the latter in characters
        self._events, self._begun, self._ended = deque[Event](), False, False
        weakref.finalize(self, job.end, "cancelled")

    def __next__(self) -> Event:
        try:
            while not (self._events or self._ended):
                self.begin()
                self._batcher.wait(self.has_news)
                self._events += self.news()
        except BaseException:
            self.close()
            raise
        if not self._events:
            raise StopIteration
        return self._events.popleft()

    def close(self) -> None:
        self.job.end("cancelled")
        self.job.prompt_is_read()
        self._events.clear()
        self._ended = True

    def begin(self) -> None:
        if not self._begun:
            self._begun = True
            self._batcher.submit(self.job)

    def has_news(self) -> bool:
        return bool(self.job.results) or self.job.gone

    def news(self) -> list[Event]:
        """The events that there are by now. If the answer has failed, it raises that after the last."""
        job, events = self.job, list[Event]()
        gone = job.gone  # before the results, since another thread may be adding the last
        for token, logprob in drained(job.results):
            if self._stops.matched is None:
                self._tokens.append(token)
                self._logprobs += [logprob] if logprob else []
                events += self._released(self._stream.add(token))
        if self._stops.matched is not None:
            job.end("stop")
        elif job.error and gone:
            if events:
                return events
            raise job.error
        if gone:
            events += self._ending()
        return events

    def _released(self, event: Reasoning | Text | None, flush: bool = False) -> list[Event]:
        if not isinstance(event, Reasoning):
            text = self._stops.add(event.text if event else "")
            event = Text(text + self._stops.flush() if flush else text)
            self._said += len(event.text)
        if not event.text:
            return []
        new, self._given_logprobs = self._logprobs[self._given_logprobs :], len(self._logprobs)
        return [replace(event, logprobs=tuple(new)) if new else event]

    def _ending(self) -> list[Event]:
        job, stream, self._ended = self.job, self._stream, True
        events = self._released(stream.flush(final=job.reason == "stop"), flush=True)
        stop = self._stops.matched
        stats = job.meter.stats(job.prompt_length, job.cached_tokens or 0, len(self._tokens) - self._earlier)
        done = Done(
            "stop" if stop is not None else job.reason or "cancelled",
            stream.answer[: self._said],
            self._tokens,
            replace(stats, synthetic=self._synthetic),
            self._prompt,
            stream.reasoning,
            stop,
            None if job.rules.top_logprobs is None else self._logprobs,
        )
        return [*events, done]
