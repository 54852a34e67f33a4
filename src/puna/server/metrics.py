"""Figures for Prometheus, under llama-server's names where it has them."""

from prometheus_client import CollectorRegistry, Counter, Gauge, generate_latest

from puna.server.messages import End


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()

        def counter(name: str, meaning: str) -> Counter:
            return Counter(f"llamacpp:{name}", meaning, registry=registry)

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(f"llamacpp:{name}", meaning, registry=registry)

        self._read = counter("prompt_tokens", "Prompt tokens that were not cached.")
        self._reading = counter("prompt_seconds", "Seconds until the first tokens of replies.")
        self._written = counter("tokens_predicted", "Tokens of finished replies.")
        self._writing = counter("tokens_predicted_seconds", "Seconds after the first tokens of replies.")
        self._drafted = counter("spec_decode_num_accepted_tokens", "Tokens that were guessed ahead.")
        self._read_speed = gauge("prompt_tokens_seconds", "Tokens a second of the last prompt.")
        self._write_speed = gauge("predicted_tokens_seconds", "Tokens a second of the last reply.")
        self.processing = gauge("requests_processing", "Requests that are with a model.")
        self.deferred = gauge("requests_deferred", "Requests that wait for a model to load.")
        self.answers = Counter(
            "puna:responses", "Responses by route and status.", ["route", "status"], registry=registry
        )

    def count(self, end: End) -> None:
        self._read.inc(end.read_tokens)
        self._reading.inc(end.prompt_seconds)
        self._written.inc(end.completion_tokens)
        self._writing.inc(end.completion_seconds)
        self._drafted.inc(end.drafted_tokens)
        self._read_speed.set(end.read_tokens / end.prompt_seconds)
        self._write_speed.set(end.completion_tokens / end.completion_seconds)

    def text(self) -> bytes:
        return generate_latest(self._registry)
