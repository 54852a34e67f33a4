from markdown_it import MarkdownIt
from playwright.sync_api import expect
from support.chat_server import DROP, HOLD


def say(page, text):
    page.fill("#prompt", text)
    page.click("#send")


def finished(page, replies=1):
    expect(page.locator(".assistant:not(.writing)")).to_have_count(replies)
    expect(page.locator("#send")).to_be_visible()
    return page.locator(".assistant").last


def configure(page, **fields):
    page.click("#open-settings")
    for name, value in fields.items():
        page.fill(f"[name={name}]", value)
    page.get_by_role("button", name="Save").click()


def contents(request):
    return [message["content"] for message in request["messages"]]


def test_a_reply_streams_with_folded_reasoning_and_its_rate(page, server):
    server.script = [{"reasoning_content": "Let me see."}, 0.02, "Olá 🦙\n```py\nprint(", "1)\n```"]
    page.select_option("#model", "Qwen3-4B")
    configure(page, system="Be brief.", temperature="0", max_tokens="50")
    say(page, "Hi")
    reply = finished(page)
    assert server.requests == [
        {
            "model": "Qwen3-4B",
            "messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}],
            "stream": True,
            "stream_options": {"include_usage": True},
            "temperature": 0,
            "max_tokens": 50,
        }
    ]
    expect(reply).to_contain_text("Olá 🦙")
    expect(reply.locator("small")).to_contain_text("Qwen3-4B · 42 tokens")
    expect(reply.get_by_text("Let me see.")).to_be_hidden()
    reply.get_by_text("Reasoning").click()
    expect(reply.get_by_text("Let me see.")).to_be_visible()
    reply.locator("figure button").click()
    assert page.evaluate("navigator.clipboard.readText()") == "print(1)"


def test_stop_regenerate_and_edit(page, server):
    server.script = ["Once upon", HOLD]
    say(page, "First")
    expect(page.locator(".writing")).to_contain_text("Once upon")
    page.click("#stop")
    expect(finished(page)).to_contain_text("stopped")
    assert server.left.wait(30)

    server.script = ["Again"]
    page.get_by_label("Regenerate").click()
    expect(finished(page)).to_contain_text("Again")
    say(page, "Second")
    finished(page, 2)
    page.get_by_label("Edit").first.click()
    page.get_by_label("Edited message").fill("Changed")
    page.get_by_text("Send again").click()
    finished(page)
    assert list(map(contents, server.requests)) == [["First"], ["First"], ["First", "Again", "Second"], ["Changed"]]


def test_conversations_outlive_a_reload_until_deleted(page, server):
    say(page, "One")
    finished(page)
    page.click("#new")
    server.script = ["Unfinished", HOLD]
    say(page, "Two")
    expect(page.locator(".writing")).to_contain_text("Unfinished")
    page.get_by_role("link", name="One").click()
    expect(page.locator(".bubble")).to_have_text("One")
    page.reload()
    expect(finished(page)).to_contain_text("Hello there.")
    page.get_by_role("link", name="Two").click()
    expect(page.locator(".assistant")).to_contain_text("Unfinished")
    page.on("dialog", lambda dialog: dialog.accept())
    page.locator("li:has([aria-current]) button").click()
    expect(page.locator("#saved a")).to_have_text(["One"])
    expect(page.locator("#welcome")).to_be_visible()


def test_keys_and_failures_are_explained(page, server):
    server.key = "secret"
    page.reload()
    expect(page.locator("#notice")).to_contain_text("needs a valid API key")
    configure(page, key="secret")
    expect(page.locator("#notice")).to_be_hidden()
    failures = [
        (503, [], "the queue is full"),
        (200, ["Half", {"error": {"message": "the engine ended"}}], "the engine ended"),
        (200, ["Half", DROP], "The connection ended before the reply did."),
    ]
    for count, (server.status, server.script, message) in enumerate(failures, 1):
        say(page, "Hi")
        expect(finished(page, count).locator(".problem")).to_have_text(message)


def test_output_stays_text(page, server):
    markup = '<b>bold</b> <img src="/v1/models"> <script>document.title = 1</script> [a](javascript:void(0))'
    server.script = [f"{markup} ![a picture]({server.url}/picture.png)"]
    say(page, markup)
    expect(finished(page)).to_contain_text(markup)
    expect(page.locator(".bubble")).to_have_text(markup)
    expect(page.locator(":is(#messages, #saved) :is(b, img, script)")).to_have_count(0)
    expect(page.locator("#messages a")).to_have_text(["a picture"])


def test_it_fits_a_phone_and_follows_the_theme(page, server):
    page.set_viewport_size({"width": 360, "height": 640})
    server.script = ["x" * 300, "\n```\n", "y " * 300, "\n```\n", "|wide" * 40, "\n", "|-" * 40]
    say(page, "z" * 300)
    finished(page)
    assert page.evaluate("[document.body, scroller].every(node => node.scrollWidth <= 360)")
    expect(page.locator("#new")).to_be_hidden()
    page.click("#menu")
    page.click("#new")
    expect(page.locator("#new")).to_be_hidden()
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(27, 25, 23)")


SAMPLES = [
    "# One\n\nSome *light*, **heavy**, ***both*** and `co*d*e` text.\n\n---\n\n### Three",
    "snake_case_name, 2 * 3 * 4, _this_, __that__, \\*not\\*, **a *b* c**, *d*, **e** and ``a ` b``",
    "1. first\n\n   more\n\n2. second\n\n   - inner\n\n   - other\n\nafter",
    "- a\n\n  ```sh\n  ls  # all\n\n  pwd\n  ```\n\n- b\n\n7. seven\n\n8. eight",
    "> quoted\n> > deeper\n\ntext\n````md\n```\nnested\n```\n````\n```\nnever closed",
    "Before\n\n| a | b |\n|:--|--:|\n| **1** | x \\| y |\n\n[link](https://a.test/x_(y)) and [*it*](mailto:a@a.test)",
]
# Each letter with the tags around it, in our nodes and in some HTML.
LETTERS = """async ([text, html]) => {
    const ours = document.createElement("div");
    ours.append(...(await import("/page/markdown.js")).markdown(text));
    ours.querySelectorAll("figcaption").forEach(node => node.remove());
    const walk = (node, path) => node.nodeType === Node.TEXT_NODE
        ? [...node.data.replace(/\\s/g, "")].map(letter => `${path} ${letter}`)
        : [...node.childNodes].flatMap(child => walk(child, path + (
            /^(DIV|SPAN|FIGURE|THEAD|TBODY|BODY)$/.test(node.tagName) ? "" : `/${node.tagName}${node.href ?? ""}`)));
    return [walk(ours, ""), walk(Document.parseHTMLUnsafe(html).body, "")];
}"""


def test_markdown_agrees_with_markdown_it(context, server):
    page = context.new_page()
    page.route("**/blank", lambda route: route.fulfill(body="", content_type="text/html"))  # no policy, to parse HTML
    page.goto(f"{server.url}/blank")
    for text in SAMPLES:
        ours, theirs = page.evaluate(LETTERS, [text, MarkdownIt().enable("table").render(text)])
        assert ours == theirs


def test_deep_and_unclosed_markdown_is_shown_whole(page):
    render = "async text => (await import('/page/markdown.js')).markdown(text).map(node => node.textContent).join('')"
    for unit in ("> ", "- ", "*a ", "[", "`` `", "_a", "[a]("):
        assert page.evaluate(render, unit * 10_000 + "the end").endswith("the end")
