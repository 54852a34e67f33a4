"""Nothing that was written is lost or misplaced."""

import json
from pathlib import Path

import pytest
from playwright.sync_api import expect
from support.chat_page import (
    HELLO,
    STORE_VERSION_1,
    STORY,
    VERSION_1,
    ask,
    choose_model,
    expect_messages,
    finished,
    open_conversation,
    say,
    use_tool,
)

pytestmark = pytest.mark.slow


def second_tab(page):
    tab = page.context.new_page()
    tab.goto(page.url)
    return tab


def begin_story(page, gate):
    gate.hold_after("Once upon")
    say(page, "A story")
    expect(page.locator(".writing .markdown").last).to_have_text("Once upon")


def test_two_tabs_add_to_one_conversation_and_neither_revives_it(page, gate):
    ask(page, "One")
    other = second_tab(page)
    finished(other)
    ask(page, "Two", 2)
    finished(other, 2)
    ask(other, "Three", 3)
    assert gate.contents() == ["One", HELLO, "Two", HELLO, "Three"]
    page.reload()
    expect_messages(page, "One", HELLO, "Two", HELLO, "Three", HELLO)

    begin_story(other, gate)
    use_tool(page, "One", "Delete")
    expect(other.locator("#welcome")).to_be_visible()
    gate.release()
    ask(other, "Afresh")
    other.close()
    page.reload()
    expect(page.locator("#saved a")).to_have_text(["Afresh"])


def test_a_tab_that_missed_the_news_still_adds_to_the_end(page, gate):
    ask(page, "One")
    deaf = page.context.new_page()
    deaf.add_init_script("BroadcastChannel = class { postMessage() {} }")
    deaf.goto(page.url)
    finished(deaf)
    ask(page, "Two", 2)
    ask(deaf, "Three", 3)
    assert gate.contents() == ["One", HELLO, "Two", HELLO, "Three"]


def test_another_tab_follows_a_reply_and_can_stop_it(page, gate):
    begin_story(page, gate)
    other = second_tab(page)
    expect(other.locator(".writing")).to_contain_text("Once upon")
    other.click("#stop")
    expect(finished(page)).to_contain_text("stopped")
    expect_messages(other, "A story", "Once upon")


def test_a_reply_goes_on_while_another_conversation_is_used(page, gate):
    begin_story(page, gate)
    page.click("#new")
    ask(page, "Meanwhile")
    open_conversation(page, "A story")
    expect(page.locator(".writing")).to_contain_text("Once upon")
    open_conversation(page, "Meanwhile")
    gate.release()
    expect_messages(page, "Meanwhile", HELLO)
    open_conversation(page, "A story")
    finished(page)
    expect_messages(page, "A story", STORY)


def test_a_reload_keeps_a_reply_as_far_as_it_got(page, gate):
    begin_story(page, gate)
    page.reload()
    expect(finished(page)).to_contain_text("interrupted")
    ask(page, "Go on", 2)
    assert gate.contents() == ["A story", "Once upon", "Go on"]


def test_a_reply_is_stored_as_it_streams_so_that_a_crash_keeps_it(page, gate):
    page.add_init_script("addEventListener('pagehide', (event) => event.stopImmediatePropagation())")
    page.reload()
    begin_story(page, gate)
    other = second_tab(page)
    expect(other.locator(".writing")).to_contain_text("Once upon")
    page.close()
    other.reload()
    expect(finished(other)).to_contain_text("interrupted")
    expect_messages(other, "A story", "Once upon")


def test_editing_and_regenerating_keep_the_old_branches_even_if_they_fail(page, gate):
    ask(page, "One")
    ask(page, "Two", 2)
    gate.down = True
    page.get_by_label("Regenerate").first.click()
    expect(finished(page).locator(".problem")).to_contain_text("cannot be reached")
    gate.down = False
    page.get_by_label("Regenerate").click()
    expect_messages(page, "One", HELLO)
    expect(finished(page).locator(".versions")).to_have_text("2 / 2")

    page.get_by_label("Edit", exact=True).click()
    page.get_by_label("Edited message").fill("A story")
    page.get_by_text("Send again").click()
    expect_messages(page, "A story", STORY)
    finished(page)
    assert gate.contents() == ["A story"]

    page.reload()
    page.locator(".user").get_by_label("Previous version").click()
    expect_messages(page, "One", HELLO)
    page.locator(".assistant").get_by_label("Previous version").click()
    expect_messages(page, "One", HELLO, "Two", HELLO)
    page.locator(".user").first.get_by_label("Delete message").click()
    expect_messages(page, "A story", STORY)
    expect(page.locator(".versions:visible")).to_have_count(0)


def test_no_empty_turn_is_sent_after_a_failure_or_a_silent_reply(page, gate):
    gate.down = True
    ask(page, "One")
    ask(page, "One", 2)
    gate.down = False
    expect(ask(page, "Two", 3)).to_contain_text(HELLO)
    assert gate.contents() == ["One\n\nTwo"]
    ask(page, "Keep silence", 4)
    expect(ask(page, "Three", 5).locator(".problem")).to_be_hidden()
    assert gate.contents() == ["One\n\nTwo", HELLO, "Keep silence\n\nThree"]


def test_a_draft_and_a_model_wait_in_their_conversation(page, gate):
    prompt = page.locator("#prompt")
    ask(page, "One")
    prompt.fill("For the first")
    page.click("#new")
    expect(prompt).to_be_empty()
    choose_model(page, "Q4_K_M")
    prompt.press_sequentially("For the new one")
    page.reload()
    expect(prompt).to_have_value("For the new one")
    open_conversation(page, "One")
    expect(prompt).to_have_value("For the first")
    expect(page.locator("#model-name")).to_contain_text("Q8_0")
    page.reload()
    expect(prompt).to_have_value("For the first")
    page.click("#new")
    expect(prompt).to_have_value("For the new one")
    prompt.press("Enter")
    finished(page)
    assert gate.chats[-1]["model"].endswith("Q4_K_M.gguf")
    page.click("#new")
    expect(page.locator("#welcome")).to_be_visible()
    expect(prompt).to_be_empty()


def test_an_unsent_edit_waits_until_it_is_sent(page):
    editor = page.get_by_label("Edited message")
    ask(page, "One")
    page.get_by_label("Edit", exact=True).click()
    editor.fill("A story")
    page.click("#new")
    open_conversation(page, "One")
    expect(editor).to_have_value("A story")
    page.reload()
    editor.press("Enter")
    expect_messages(page, "A story", STORY)
    page.locator(".user").get_by_label("Previous version").click()
    expect_messages(page, "One", HELLO)


def test_a_full_context_leaves_out_the_oldest_turns_visibly(page, gate):
    choose_model(page, "Q4_K_M")  # it holds 512 bytes
    for count, letter in enumerate("abc", 1):
        reply = ask(page, letter * 130, count)
    expect(reply).to_contain_text(HELLO)
    expect(reply.locator(".note")).to_contain_text("the oldest 2 messages")
    expect(page.locator(".divider + .user")).to_contain_text("b" * 130)

    expect(ask(page, "d" * 600, 4).locator(".problem")).to_contain_text("context")
    expect(page.locator(".divider + .user")).to_contain_text("b" * 130)
    reply = ask(page, "Shorter", 5)
    expect(reply).to_contain_text(HELLO)
    expect(reply.locator(".note")).to_contain_text("1 message that the server refused")


def test_rename_and_search_through_every_branch(page):
    ask(page, "A story")
    page.get_by_label("Edit", exact=True).click()
    page.get_by_label("Edited message").fill("Changed")
    page.keyboard.press("Enter")
    expect_messages(page, "Changed", HELLO)
    page.click("#new")
    ask(page, "Other (1+1)")
    use_tool(page, "A story", "Rename")
    page.keyboard.type("Tales\n")
    expect(page.locator("#saved a")).to_have_text(["Other (1+1)", "Tales"])
    for phrase, found in [("(1+", ["Other"]), ("tales", ["Tales"]), ("alpaca", []), ("LLAMA  lived", ["Tales"])]:
        page.fill("#search", phrase)
        expect(page.locator("#saved a")).to_have_count(len(found))
        expect(page.locator("#saved a")).to_contain_text(found)
    expect(page.locator("mark")).to_have_text("llama lived")
    open_conversation(page, "Tales")
    expect_messages(page, "A story", STORY)


def exported(page):
    with page.expect_download() as download:
        page.click("#export-all")
    return Path(download.value.path()).read_bytes()


def import_file(page, data):
    page.set_input_files("#archive", {"name": "chats.json", "mimeType": "application/json", "buffer": data})


@pytest.fixture
def migrated(visit, gate):
    """The page, opened where version 1 of it stored version_1.json."""
    old = visit(gate.url, "/page/icon.svg")
    old.evaluate(STORE_VERSION_1, VERSION_1)
    page = old.context.new_page()
    page.goto(f"{gate.url}/#41401633462678389126")
    return page


def expect_version_1(page):
    blue, red, green = (image["value"] for image in VERSION_1["images"])
    expect(page.locator("#saved a")).to_have_text(["An image", "What are these? 🦙"])
    open_conversation(page, "An image")
    expect(page.locator(".user img")).to_have_attribute("src", green)
    expect(finished(page)).to_contain_text("Once upon")
    open_conversation(page, "What are these?")
    first = ["What are these? 🦙", "One is red, and 2*3*4 = 24."]
    expect_messages(page, *first, "And now?", "", "Once more", "Still red.")
    for index, url in enumerate([red, blue]):
        expect(page.locator(".user img").nth(index)).to_have_attribute("src", url)
    page.locator("summary").first.click()
    expect(page.locator("details").first).to_contain_text("Two flat colours.")
    expect(page.locator(".assistant small").first).to_have_text("Qwen3-4B · 42 tokens · 704.5 tokens/s")
    expect(page.locator(".assistant .problem").nth(1)).to_have_text("the queue is full")
    expect(page.locator("#model-name")).to_have_text("Qwen3-4B")
    expect(page.get_by_text("Missing")).to_be_visible()


def test_what_version_1_stored_opens_whole_and_can_be_continued(migrated, gate):
    page = migrated
    finished(page, 3)  # its old address leads to it
    expect_version_1(page)
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    choose_model(page, "Q8_0")
    expect(page.get_by_text("Missing")).to_be_hidden()
    expect(ask(page, "Thanks", 4)).to_contain_text(HELLO)
    assert gate.contents()[::3] == ["Be brief.", "And now?\n\nOnce more"]
    assert gate.chats[-1]["options"] == {"temperature": 0.5}
    use_tool(page, "An image", "Delete")
    expect(page.locator("#saved a")).to_have_count(1)
    page.reload()
    finished(page, 4)
    expect(page.locator("#saved a")).to_have_count(1)


def test_a_chat_begun_at_a_mistyped_address_can_be_imported(visit, gate):
    page = visit(gate.url, "/#not an id!")
    ask(page, "One")
    import_file(page, exported(page))
    expect(page.locator("#sidebar-status")).to_contain_text("already here")


def test_an_export_opens_whole_in_another_browser_and_a_damaged_one_changes_nothing(migrated, visit, gate):
    finished(migrated, 3)
    data = exported(migrated)
    page = visit(gate.url)
    cyclic = json.loads(data)
    cyclic["conversations"][1]["messages"][0]["parent"] = cyclic["conversations"][1]["leaf"]
    for damaged, cause in [
        (data[:-20], "chats.json is not a whole file"),
        (data.replace(b'"version":2', b'"version":3'), "has version 3"),
        (data.replace(b'"Once upon"', b"7"), "Conversation 1 in chats.json is damaged"),
        (json.dumps(cyclic).encode(), "Conversation 2 in chats.json is damaged"),
    ]:
        import_file(page, damaged)
        expect(page.locator("#sidebar-status")).to_contain_text(cause)
    import_file(page, b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"))
    expect(page.locator("#sidebar-status")).to_have_text("Imported 2 conversations.")
    expect_version_1(page)
    import_file(page, data)
    expect(page.locator("#sidebar-status")).to_contain_text("already here")
    assert json.loads(exported(page)) == json.loads(data)
