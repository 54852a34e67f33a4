"""What it costs the chat page to show a streaming reply, by its length: python benchmarks/chat_page.py

Each kind of text is fed to the page's Markdown view in small pieces, each of which is rendered and drawn before the
next. The figures are processor time for 1,000 characters, in the browser's main thread and in the server with its
rendering process. They stay level if the cost grows only with the length. This needs Chromium and Playwright.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager

import psutil
from playwright.sync_api import sync_playwright

PIECE = 200  # characters
# What each kind begins with, and what it then repeats.
KINDS = {
    "prose": ("", "A **bold** claim, $x^2 + y^2$ and `code` in one of many paragraphs.\n\n"),
    "code": ("```python\n", "total = add(total, 1)  # one of many lines\n"),
    "list": ("", "1. One of *many* items\n"),
    "table": ("| a | b |\n|-|-|\n", "| one of many | rows |\n"),
    "paragraph": ("", "One paragraph goes on. "),
}
STREAM = """async ([text, piece]) => {
  const { MarkdownView } = await import("/page/markdown.js");
  const wait = setTimeout;
  const fetchOnce = fetch;
  let answered = null;
  window.setTimeout = (action, delay) => wait(action, delay < 100 ? 0 : delay); // without the pause between renderings
  window.fetch = (...request) => (answered = fetchOnce(...request));
  const view = new MarkdownView();
  document.getElementById("messages").append(view.node);
  for (let end = piece; end < text.length + 2 * piece; end += piece) {
    view.update(text.slice(0, end), end >= text.length + piece);
    await new Promise(requestAnimationFrame);
    await answered;
    await new Promise(requestAnimationFrame);
  }
}"""


@contextmanager
def server():
    command = [sys.executable, "-m", "puna", "serve", "--host", "127.0.0.1", "--port", "0"]
    with tempfile.TemporaryDirectory() as home:
        environment = os.environ | {"PUNA_HOME": home}
        with psutil.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
            try:
                yield process, next(found[1] for line in process.stderr if (found := re.search(r"on (http\S+)", line)))
            finally:
                process.terminate()


def server_seconds(process):
    return sum(sum(each.cpu_times()[:2]) for each in [process, *process.children()])


def measure(browser, process, url, text):
    """The seconds of the browser and of the server."""
    page = browser.new_page()
    page.goto(url)
    session = page.context.new_cdp_session(page)
    session.send("Performance.enable", {"timeDomain": "threadTicks"})
    before = server_seconds(process)
    page.evaluate(STREAM, [text, PIECE])
    metrics = {metric["name"]: metric["value"] for metric in session.send("Performance.getMetrics")["metrics"]}
    page.close()
    return metrics["TaskDuration"], server_seconds(process) - before


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lengths", type=int, nargs="*", default=[10_000, 40_000, 160_000])
    lengths = parser.parse_args().lengths
    with server() as (process, url), sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        measure(browser, process, url, "```python\nwarm_up()\n```\n" * 100)
        print(f"{'':10}{'characters':>12}{'browser, ms':>14}{'server, ms':>14}")
        for kind, (opening, unit) in KINDS.items():
            for length in lengths:
                seconds = measure(browser, process, url, opening + unit * (length // len(unit)))
                print(f"{kind:10}{length:12,}", *(f"{1e6 * each / length:13.1f}" for each in seconds), flush=True)


if __name__ == "__main__":
    main()
