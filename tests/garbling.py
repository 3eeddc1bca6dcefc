"""A scripted server whose answers are sentences, until it breaks."""

import random
import threading

from tests.scripted import DONE, TEMPLATE_TOKENS, count_words, delta, usage

SENTENCE = "the a of to river stone light walks over under green slowly house and then we saw many small boats"
WORDS = SENTENCE.split()


class Garbling:
    """An answer is `!!!!` if `breaks` says so, given the requests in flight."""

    def __init__(self, breaks=lambda in_flight: False, gap_s=0.004):
        self._breaks, self._gap_s, self._lock, self._in_flight = breaks, gap_s, threading.Lock(), 0
        self._random = random.Random(0)

    def __call__(self, call):
        with self._lock:
            self._in_flight += 1
            broken = self._breaks(self._in_flight)
            words = ["!" if broken else f" {self._random.choice(WORDS)}" for _ in range(call.tokens)]
        try:
            call.start()
            call.write(*(step for word in words for step in (self._gap_s, delta(content=word))))
        finally:
            with self._lock:
                self._in_flight -= 1
        call.write(delta("length"), usage(count_words(call.prompt) + TEMPLATE_TOKENS, call.tokens), DONE)
        call.end()
