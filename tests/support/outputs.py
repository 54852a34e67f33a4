"""What puna makes of a tiny model's tokens, in the form of its `expected`."""

from puna.engine.messages import Encode


def puna_output(model, loaded):
    with loaded:
        if model.decoder_tokens:
            return loaded.logits(model.decoder_tokens, source=model.tokens)
        if model.variant.output == "logits":
            return loaded.logits(model.tokens)
        # `embed` and `rerank` take only text.
        pooling = "none" if model.variant.output == "states" else loaded._runtime.prompts.pooling
        (rows,) = loaded._runtime.events(Encode([model.tokens], pooling))
        return rows.values
