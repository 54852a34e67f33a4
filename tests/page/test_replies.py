"""What a reply looks like while it streams and after, and the controls around it."""

import re
from itertools import pairwise

from playwright.sync_api import expect
from support.chat_page import (
    HELLO,
    LONG_CODE,
    LONG_PARAGRAPH,
    MARKUP,
    PHONE,
    REPLIES,
    STORY,
    ask,
    attach,
    configure,
    expect_messages,
    finished,
    open_conversation,
    png,
    say,
)

AT_THE_END = "() => scroller.scrollTop > 0 && scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 2"


def clipboard(page):
    return page.evaluate("navigator.clipboard.readText()")


def test_settings_are_sent_and_reasoning_is_folded(page, gate):
    configure(page, system="Be brief.", temperature="0", max_tokens="50")
    reply = ask(page, "Please think")
    assert gate.contents() == ["Be brief.", "Please think"]
    assert gate.chats[0]["options"] == {"temperature": 0, "num_predict": 50}
    expect_messages(page, "Please think", "Olá 🦙")
    expect(reply.get_by_text("Let me")).to_be_hidden()
    reply.get_by_text("Reasoning").click()
    expect(reply.locator("details strong")).to_have_text("see")

    configure(page, max_tokens="1")
    expect(ask(page, "Hi", 2).locator("small")).to_have_text(re.compile("Q8_0 · 1 token · cut at the token limit$"))
    assert gate.chats[1]["messages"][2] == {"role": "assistant", "content": "Olá 🦙"}


def test_rich_text_streams_into_what_it_is_whole(page, gate):
    gate.piece_length = 5
    gate.hold_after("counts twice.")
    say(page, "A quadratic")
    answer = page.locator(".assistant > .markdown")
    expect(answer.locator("blockquote")).to_have_text("A double root counts twice.")
    expect(answer.locator(".verbatim")).to_have_count(0)
    streamed = answer.inner_html()
    gate.release()
    finished(page)
    page.reload()
    expect(answer.locator("math")).to_have_count(6)
    assert answer.inner_html() == streamed
    expect(answer.locator("td")).to_have_text(["Norm", "‖v‖=∑ivi2", "5.0", "Volume", "2*3*4", "24"])
    expect(answer.locator("ol ul li")).to_have_count(2)
    expect(answer.get_by_role("checkbox", checked=True)).to_have_count(1)
    expect(answer.get_by_role("link")).to_have_attribute("href", "https://a.test/wiki/Root_(mathematics)")
    expect(answer.locator(".keyword")).to_have_text(["def", "return"])
    numerator, denominator = (answer.locator("mfrac").first.locator("> *").nth(i).bounding_box() for i in (0, 1))
    assert numerator["y"] + numerator["height"] <= denominator["y"]


def test_code_that_is_selected_and_copied_keeps_its_lines(page):
    expect(ask(page, "A program").locator("pre .comment")).to_have_count(300)
    page.locator("pre").select_text()
    page.keyboard.press("ControlOrMeta+c")
    assert clipboard(page).rstrip() == LONG_CODE.rstrip()


def test_markup_stays_text(page):
    expect(ask(page, f"{MARKUP} markup").get_by_role("link")).to_have_text("a picture")
    expect_messages(page, f"{MARKUP} markup", f"{MARKUP} a picture")
    expect(page.locator(":is(#messages, #saved) :is(b, img, script)")).to_have_count(0)


def test_a_long_block_is_rendered_once_and_can_be_copied_while_it_grows(page, gate):
    gate.piece_length = 40
    gate.hold_after("step 5\n")
    say(page, "A program")
    lines = page.locator("pre code")
    expect(lines).to_have_count(6)
    page.get_by_label("Copy code").hover()
    page.mouse.down()
    page.evaluate("scroller.style.overflow = 'clip'; scroller.style.minHeight = 0")  # the button stays under the mouse
    gate.release()
    gate.hold_after("step 299\n")
    expect(lines.nth(20)).to_be_attached()
    page.mouse.up()
    copied = clipboard(page)
    assert len(copied) > 500 and LONG_CODE.startswith(copied)
    gate.release()
    finished(page)
    expect(page.locator("pre .comment")).to_have_count(300)
    assert page.locator("pre").text_content() == LONG_CODE
    # Besides the whole text at the end, only each tail's last lines are rendered again.
    assert sum(map(len, gate.rendered)) < 2 * len(REPLIES["program"]) + 200 * len(gate.rendered)


def test_one_huge_paragraph_is_rendered_ever_more_rarely_but_shown_at_once(page, gate):
    gate.piece_length = 50
    gate.hold_after("word1999")
    say(page, "Now ramble")
    expect_messages(page, "Now ramble", LONG_PARAGRAPH)
    long = [len(text) for text in gate.rendered if len(text) > 2000]
    assert long
    assert all(later >= earlier * 1.125 for earlier, later in pairwise(long))


def test_a_space_stays_between_rendered_text_and_what_awaits_rendering(page, gate):
    gate.hold_after("word9 ")
    say(page, "Now ramble")
    expect(page.locator(".markdown p")).to_contain_text("word9")
    page.route("**/page/render", lambda route: route.abort())
    gate.release()
    expect_messages(page, "Now ramble", LONG_PARAGRAPH)


def test_conversations_stay_readable_while_the_server_is_down(page, gate):
    expect(ask(page, "A quadratic").locator("blockquote")).to_be_visible()
    page.reload()
    expect(page.locator("blockquote")).to_be_visible()
    page.click("#new")
    page.route("**/page/render", lambda route: route.abort())
    ask(page, "A story")
    gate.down = True
    open_conversation(page, "A quadratic")
    expect(page.locator("math")).to_have_count(6)
    open_conversation(page, "A story")
    expect_messages(page, "A story", STORY)
    expect(page.locator(".verbatim")).to_have_text(STORY)
    page.unroute("**/page/render")
    gate.down = False
    expect(page.locator(".verbatim")).to_have_count(0)
    expect_messages(page, "A story", STORY)


def test_a_broken_connection_keeps_the_text_and_says_so(page, gate):
    gate.hold_after("Once upon")
    say(page, "A story")
    expect_messages(page, "A story", "Once upon")
    gate.down = True
    gate.release()
    expect(finished(page).locator(".problem")).to_contain_text("connection ended")
    expect_messages(page, "A story", "Once upon")


def test_a_double_click_on_send_does_not_stop_and_focus_returns(page, gate):
    prompt = page.locator("#prompt")
    expect(prompt).to_be_focused()
    gate.hold_after("Once upon")
    prompt.fill("A story")
    page.click("#send")
    expect(page.locator("#stop")).to_be_visible()
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    expect(prompt).to_be_focused()
    gate.release()
    finished(page)
    expect_messages(page, "A story", STORY)

    gate.hold_after("Once upon")
    page.get_by_label("Regenerate").click()
    expect(prompt).to_be_focused()
    expect_messages(page, "A story", "Once upon")
    say(page, "Too early")
    page.click("#stop")
    expect(finished(page)).to_contain_text("stopped")
    expect(prompt).to_be_focused()
    expect(prompt).to_have_value("Too early")
    configure(page)
    expect(prompt).to_be_focused()


def test_the_view_follows_the_reply_after_photos_until_the_user_scrolls_up(page, gate):
    page.set_viewport_size({"width": 400, "height": 500})
    attach(page, {"one.png": png(1600, 1200), "two.png": png(1600, 1200)})
    gate.hold_after("real roots")
    say(page, "A quadratic")
    expect(page.get_by_text("positive gives")).to_be_in_viewport()
    page.wait_for_function(AT_THE_END)
    page.mouse.move(200, 200)
    page.mouse.wheel(0, -2000)
    expect(page.locator("#to-end")).to_be_visible()
    gate.release()
    expect(finished(page).locator("blockquote")).to_be_attached()
    expect(page.locator(".user img").first).to_be_in_viewport()
    page.click("#to-end")
    page.wait_for_function(AT_THE_END)


def test_a_phone_on_plain_http_can_copy_and_everything_fits(visit, gate):
    page = visit(gate.url.replace("127.0.0.1", "phone.test"), **PHONE, color_scheme="dark")
    assert not page.evaluate("isSecureContext")
    attach(page, {f"{number}.png": png() for number in range(10)})
    expect(page.locator("#attached img")).to_have_count(10)
    page.fill("#prompt", "Something wide\n" * 40 + "z" * 300)
    expect(page.locator("#send")).to_be_in_viewport(ratio=1)
    page.tap("#send")
    expect(finished(page).locator("math")).to_have_count(2)
    assert page.evaluate("[document.body, scroller].every((node) => node.scrollWidth <= 320)")
    expect(page.locator("body")).to_have_css("background-color", "rgb(27, 25, 23)")

    page.tap("#menu")
    page.tap("#new")
    expect(page.locator("#new")).to_be_hidden()
    page.fill("#prompt", "Hi")
    page.tap("#send")
    finished(page).get_by_label("Copy").tap()
    page.press("#prompt", "ControlOrMeta+v")
    expect(page.locator("#prompt")).to_have_value(HELLO)
