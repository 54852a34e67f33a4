"""Figures for Prometheus, under llama-server's names where it has them."""

from prometheus_client import CollectorRegistry, Counter, Gauge, generate_latest

from puna.results import Usage


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()

        def counter(name: str, meaning: str) -> Counter:
            return Counter(f"llamacpp:{name}", meaning, registry=registry)

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(f"llamacpp:{name}", meaning, registry=registry)

        self._prefill_tokens = counter("prompt_tokens", "Prompt tokens that were not cached.")
        self._prefill_seconds = counter("prompt_seconds", "Seconds until the first tokens of replies.")
        self._decode_tokens = counter("tokens_predicted", "Tokens of finished replies.")
        self._decode_seconds = counter("tokens_predicted_seconds", "Seconds after the first tokens of replies.")
        self._drafted = counter("spec_decode_num_accepted_tokens", "Tokens that were guessed ahead.")
        self._prefill_speed = gauge("prompt_tokens_seconds", "Tokens a second of the last prompt.")
        self._decode_speed = gauge("predicted_tokens_seconds", "Tokens a second of the last reply.")
        self.processing = gauge("requests_processing", "Requests that are with a model.")
        self.deferred = gauge("requests_deferred", "Requests that wait for a model to load.")
        self.answers = Counter(
            "puna:responses", "Responses by route and status.", ["route", "status"], registry=registry
        )

    def count(self, usage: Usage) -> None:
        self._prefill_tokens.inc(usage.uncached_tokens)
        self._prefill_seconds.inc(usage.prompt_seconds)
        self._decode_tokens.inc(usage.completion_tokens)
        self._decode_seconds.inc(usage.completion_seconds)
        self._drafted.inc(usage.drafted_tokens)
        self._prefill_speed.set(usage.uncached_tokens / usage.prompt_seconds)
        self._decode_speed.set(usage.completion_tokens / usage.completion_seconds)

    def text(self) -> bytes:
        return generate_latest(self._registry)
