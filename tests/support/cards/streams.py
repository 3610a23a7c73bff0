"""The streams and events of the stand-in for an NVIDIA card: work that waits in line."""

from collections import deque


class Stream:
    """Runs its work in order, but only when asked to. No other stream waits for it unasked."""

    def __init__(self, card):
        self.card, self.queue, self.done = card, deque(), 0

    @property
    def issued(self):
        return self.done + len(self.queue)

    def enqueue(self, work):
        with self.card.lock:
            self.queue.append(work)
            self.card.maybe_catch_up()

    def run_until(self, count):
        """As on a card, an error in the work is raised by whichever call comes to wait for it."""
        with self.card.lock:
            while self.done < count:
                self.done += 1
                self.queue.popleft()()

    def synchronize(self):
        self.card.note_wait()
        self.run_until(self.issued)

    def wait_event(self, event):
        stream, count = event.stream, event.count
        if stream:
            self.enqueue(lambda: stream.run_until(count))

    def wait_stream(self, stream):
        event = Event(self.card)
        event.record(stream)
        self.wait_event(event)


class Event:
    def __init__(self, card):
        self.card, self.stream, self.count = card, None, 0

    def record(self, stream=None):
        self.card.refuse_in_capture("an event for the host")
        self.card.calls.append("record")
        self.stream = stream or self.card.current_stream()
        self.count = self.stream.issued

    def synchronize(self):
        self.card.note_wait()
        if self.stream:
            self.stream.run_until(self.count)

    def query(self):
        """The card makes a little headway, so that a loop which polls comes to an end."""
        if not self.stream or self.stream.done >= self.count:
            return True
        self.stream.run_until(self.stream.done + 1)
        return False
