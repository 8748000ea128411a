"""Finding topics and partitions as they appear, on a thread that may wait for a slow broker."""

import threading
import time
from typing import Any

from embertier.stream import kafka

_WAIT_SECONDS = 10.0
_LEAST_PAUSE_SECONDS, _MOST_PAUSE_SECONDS = 0.25, 5.0


class TopicWatcher(threading.Thread):
    """It has a consumer to itself, since a consumer takes one call at a time, and closes it.

    Another thread may read and set its attributes, each of which is replaced whole.
    """

    def __init__(self, consumer: Any, topic: str, wanted: frozenset[str]) -> None:
        super().__init__(name="embertier-kafka", daemon=True)
        self._consumer, self._topic, self.wanted = consumer, topic, wanted
        self.partitions: dict[str, int] = {}  # how many, of the wanted topics that Kafka lists
        self.refusal = ""
        self.is_answered = False  # whether Kafka has answered the last question
        self.has_looked, self.stop = threading.Event(), threading.Event()

    def run(self) -> None:
        pause = 0.0
        while not self.stop.wait(pause):
            began, pause = time.monotonic(), _LEAST_PAUSE_SECONDS
            self.is_answered = False
            try:
                while self._consumer.poll(0) is not None:  # serves callbacks, as for a new token
                    pass
                self._look()
            except kafka.client.KafkaException:
                continue
            self.is_answered = True
            self.has_looked.set()
            # A large cluster takes long to list, and is asked less often.
            pause = min(max(20 * (time.monotonic() - began), pause), _MOST_PAUSE_SECONDS)
        self._consumer.close()

    def _look(self) -> None:
        listed = self._consumer.list_topics(timeout=_WAIT_SECONDS).topics
        shown = [listed[name] for name in sorted(self.wanted & listed.keys())]
        if not shown:  # a listing leaves out the topics that this user may not see
            shown = list(self._consumer.list_topics(self._topic, _WAIT_SECONDS).topics.values())
        refused = {t.topic: t.error for t in shown if t.error and kafka.cure_for(t.error)}
        self.partitions = {
            t.topic: len(t.partitions) for t in shown if t.partitions and t.topic not in refused
        }
        texts = (f"Kafka refuses the topic {t}: {kafka.explained(e)}" for t, e in refused.items())
        self.refusal = next(texts, "")
