import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from puna.cli.asking import Asker
from puna.cli.flags import given, load, option_flags, setting_flags
from puna.cli.ollama_flags import WithOllamaFlags, ollama_flags, pull_insecurely, translated
from puna.cli.terminal import interactive, note, read_text, write_json

if TYPE_CHECKING:
    from puna import Model

_NO_PROMPT = "there is no prompt; give one as an argument or pipe it in"
_IMAGE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command(cls=WithOllamaFlags, flags=lambda: setting_flags() + option_flags() + ollama_flags())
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

    An image's path in PROMPT adds that image. Piped input comes after PROMPT. With neither, a chat begins. An embedding
    model prints the prompt's vector. The defaults in brackets apply where the model states none.
    """
    options = translated(given(values, option_flags()), values)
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

    def ask(model: "Model") -> Asker:
        if verbose:
            note(f"Loaded in {time.perf_counter() - start:.2f} s, with a context of {model.context} tokens")
        if model.embeds and (options or raw or system is not None):
            raise click.UsageError("an embedding model takes no flags that are for writing text")
        if not model.embeds and (values["truncate"] is not None or values["dimensions"] is not None):
            raise click.UsageError("--truncate and --dimensions are for embedding models")
        display = {"verbose": verbose, "shows_reasoning": not values["hidethinking"], "wraps": not values["nowordwrap"]}
        return Asker(model=model, system=system, raw=raw, options=options, **display)

    if chatting:
        _chat(name, values, ask, images)
        return
    with load(name, values) as model:
        asker = ask(model)
        # The pipe is read only now, so that whatever feeds it has worked while the model loaded.
        if model.embeds:
            text = _prompt(" ".join(words), words)
            write_json(_embedding(model, text, images, values["truncate"] is not False, values["dimensions"]))
            return
        question = asker.question(" ".join(words), images)  # piped text may be a stranger's, so it names no file
        question["content"] = _prompt(question["content"], words)
        printer = asker.printer()
        if whole:
            printer.choices(asker.reply([question]), as_json)
        else:
            printer.stream(asker.stream([question]))


def _chat(name: str, values: dict[str, Any], ask: Callable[["Model"], Asker], images: tuple[Path, ...]) -> None:
    from puna.cli.conversation import converse
    from puna.cli.session import Session

    with closing(Session(name, values, ask)) as session:
        if session.asker.model.embeds:
            raise click.ClickException(_NO_PROMPT)
        session.images += images
        converse(session)


def _prompt(typed: str, words: tuple[str, ...]) -> str:
    prompt = "\n\n".join(filter(None, [typed, "" if interactive() else read_text()]))
    if not prompt and not words:
        raise click.ClickException(_NO_PROMPT)
    return prompt


def _embedding(
    model: "Model", text: str, images: tuple[Path, ...], truncate: bool, dimensions: int | None
) -> list[float]:
    item = {"text": text, "image": images} if images else text
    vectors: Any = model.embed([item], dimensions=dimensions, truncate=truncate, counts=True)
    if vectors.truncated:
        note(f"The text was cut to {model.context} tokens, and lost {vectors.truncated[0]}.")
    return vectors[0].tolist()
