import time
from collections.abc import Generator
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from puna.cli.flags import given, load, option_flags, setting_flags, structure_flags
from puna.cli.ollama_flags import WithOllamaFlags, ollama_flags, pull_insecurely, translated
from puna.cli.replies import Printer, write_calls
from puna.cli.terminal import interactive, note, read_text, write, write_json, write_reasoning

if TYPE_CHECKING:
    from puna import Model, Piece, Reply

_IMAGE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command(cls=WithOllamaFlags, flags=lambda: setting_flags() + option_flags() + structure_flags() + ollama_flags())
@click.argument("name", metavar="MODEL")
@click.argument("words", metavar="[PROMPT]", nargs=-1)
@click.option("--system", help="A system prompt.")
@click.option("--image", "images", multiple=True, type=_IMAGE, help="An image for the first message. Repeatable.")
@click.option("--raw", is_flag=True, help="Continue the text as it is, without the chat template.")
@click.option("--json", "as_json", is_flag=True, help="Print each choice whole, as a line of JSON.")
@click.option("--verbose", "-v", is_flag=True, help="Report token counts and timings.")
def run(
    name: str,
    words: tuple[str, ...],
    system: str | None,
    images: tuple[Path, ...],
    raw: bool,
    as_json: bool,
    verbose: bool,
    **values: Any,
) -> None:
    """Answer a prompt, or chat.

    Piped input comes after PROMPT. With neither, a chat begins. An embedding model prints the prompt's vector. The
    defaults in brackets apply where the model states none.
    """
    options = translated(given(values, option_flags() + structure_flags()), values)
    chatting = not words and interactive()
    whole = as_json or options.get("n", 1) > 1
    if raw and (system is not None or values["chat_template"]):
        raise click.UsageError("--raw uses no template, so it takes neither --system nor --chat-template")
    if "logprobs" in options and not as_json:
        raise click.UsageError("--logprobs are shown only with --json")
    if chatting and whole:
        raise click.UsageError("--json and --n need a PROMPT or piped input")

    if values["insecure"]:
        pull_insecurely(name)
    start = time.perf_counter()
    with load(name, values) as model:
        if verbose:
            note(f"Loaded in {time.perf_counter() - start:.2f} s, with a context of {model.context} tokens")
        if model.embeds:
            if options or raw or system is not None:
                raise click.UsageError("an embedding model takes no flags that are for writing text")
            text = {"text": _prompt(words), "image": images} if images else _prompt(words)
            write_json(_embedding(model, text, values["truncate"] is not False, values["dimensions"]))
            return
        if values["truncate"] is not None or values["dimensions"] is not None:
            raise click.UsageError("--truncate and --dimensions are for embedding models")
        new_printer = partial(Printer, model, verbose, not values["hidethinking"])
        opening = [] if system is None else [{"role": "system", "content": system}]

        def ask(turns: list[dict[str, Any]]) -> Generator["Piece", None, None]:
            if raw:
                return model.stream(turns[-1]["content"], images=turns[-1]["images"], **options)
            return model.chat([*opening, *turns], stream=True, **options)

        if chatting:
            from puna.cli.conversation import converse

            converse(ask, new_printer, images)
            return
        prompt = _prompt(words)  # only now, so that whatever feeds the pipe has worked while the model loaded
        turns, printer = [{"role": "user", "content": prompt, "images": images}], new_printer()
        if not whole:
            printer.stream(ask(turns))
            return
        reply = model.generate(prompt, images=images, **options) if raw else model.chat([*opening, *turns], **options)
        for number, choice in enumerate(reply.choices, 1):
            _show(replace(choice, reasoning="") if values["hidethinking"] else choice, number, as_json)
            printer.report(choice)


def _prompt(words: tuple[str, ...]) -> str:
    prompt = "\n\n".join(filter(None, [" ".join(words), "" if interactive() else read_text()]))
    if not prompt and not words:
        raise click.ClickException("there is no prompt; give one as an argument or pipe it in")
    return prompt


def _embedding(model: "Model", text: str | dict[str, Any], truncate: bool, dimensions: int | None) -> list[float]:
    fitted = model.truncate(model.embed_tokens(text), model.context) if truncate and isinstance(text, str) else text
    (vector,) = model.embed([fitted], dimensions=dimensions)
    return vector.tolist()


def _show(choice: "Reply", number: int, as_json: bool) -> None:
    if as_json:
        write_json({name: value for name, value in asdict(choice).items() if name != "choices"})
    else:
        write_reasoning(choice.reasoning + "\n" * bool(choice.reasoning))
        write(f"[{number}] {choice.text}\n")
        write_calls(choice.tool_calls)
