"""Every way of sending an image gives the model the same prompt."""

import base64
import shutil
from unittest import mock

import pytest
from support.command import puna_command, refusal
from support.serving import serving
from support.tiny import tiny
from support.vision_models import picture, saved, vision_model

import puna

QUESTION = "What is this?"
GREEDY = {"max_tokens": 8, "temperature": 0}
DATA = saved(picture(50, 30))
BASE64 = base64.b64encode(DATA).decode()
URL = f"data:image/png;base64,{BASE64}"
TEXT = {"type": "text", "text": QUESTION}
IMAGE_URL = {"type": "image_url", "image_url": {"url": URL}}


def said(content, **more):
    return [{"role": "user", "content": content, **more}]


@pytest.fixture(scope="module")
def path():
    return str(vision_model("smolvlm").gguf)


@pytest.fixture(scope="module")
def model(path):
    with puna.load(path, threads=1) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def expected(model):
    reply = model.chat(QUESTION, images=DATA, **GREEDY)
    assert reply.text != model.chat(QUESTION, images=picture(50, 30, seed=1), **GREEDY).text
    return reply


@pytest.fixture(scope="module")
def base_url(path, home):
    with serving(path, tiny("llama").gguf, "--threads", 1) as running:
        yield running.url


@pytest.fixture
def file(tmp_path):
    (file := tmp_path / "my photo.png").write_bytes(DATA)
    return file


def test_python(model, expected, file):
    forms = [said([{"type": "image", "image": file}, TEXT]), said([IMAGE_URL, TEXT]), said(QUESTION, images=[DATA])]
    replies = [model.chat(form, **GREEDY) for form in forms] + [model.chat(QUESTION, images=[str(file)], **GREEDY)]
    replies.append(model.generate(model.apply_template(QUESTION, images=URL), images=URL, **GREEDY))
    assert [reply.tokens for reply in replies] == [expected.tokens] * 5


def test_text_in_a_message_is_never_a_path_or_a_placeholder(model, expected, file):
    with pytest.raises(puna.RequestError, match="fetches no images"):
        model.chat(said([{"type": "image", "image": str(file)}]))
    tokens = model.chat_tokens(f"<image>{QUESTION}", images=DATA)
    assert len(tokens) == expected.usage.prompt_tokens + len(model.tokenize("<image>"))


def test_a_template_that_knows_no_images_and_a_tools_result(path):
    call = {"type": "function", "function": {"name": "look", "arguments": {}}}
    messages = [*said([TEXT, IMAGE_URL]), {"role": "assistant", "tool_calls": [call]}]
    messages.append({"role": "tool", "content": [IMAGE_URL, TEXT]})
    with puna.load(path, chat_template="chatml") as model:
        text = model.apply_template(messages)
        assert f"{QUESTION}<image><|im_end|>" in text and f"<image>{QUESTION}" in text
        assert model.chat(messages, max_tokens=1).usage.prompt_tokens == len(model.chat_tokens(messages))


def test_an_image_is_decoded_again_only_if_it_must_be_encoded(path, expected, monkeypatch):
    monkeypatch.setattr("puna.api.images.PREPROCESSED_BYTES", 0)
    with puna.load(path) as model:
        vision = model._runtime.prompts.images.vision
        monkeypatch.setattr(vision, "preprocess", preprocess := mock.Mock(wraps=vision.preprocess))
        model.chat_tokens(QUESTION, images=DATA)
        assert [model.chat(QUESTION, images=DATA, **GREEDY).tokens for _ in range(3)] == [expected.tokens] * 3
    assert preprocess.call_count == 2


def test_limits(path, model):
    with pytest.raises(puna.RequestError, match="2 of <image>, but there are 1 images"):
        model.generate("<image><image>", images=DATA)
    with pytest.raises(puna.ContextError, match="image_tokens"):
        model.chat(QUESTION, images=[DATA] * 100)
    with puna.load(path, image_tokens=16) as small:
        assert small.chat_tokens("?", images=DATA).count(*small.tokenize("<image>", parse_special=True)) == 16


def test_the_command(path, expected, file):
    apart = [shutil.copy(path, file.parent), "--projector", vision_model("smolvlm").projector]
    out, _ = puna_command("run", *apart, QUESTION, "--image", file, "--max-tokens", 8, "--temperature", 0, "--json")
    assert str(expected.tokens).replace(" ", "") in out.replace(" ", "")
    file.write_bytes(DATA[:100])
    assert f"{file} is damaged" in refusal("run", path, QUESTION, "--image", file)


def test_openai(openai_client, path, expected):
    reply = openai_client.chat.completions.create(model=path, messages=said([IMAGE_URL, TEXT]), **GREEDY)
    assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == (
        expected.text,
        expected.usage.prompt_tokens,
    )
    parts = [{"type": "input_image", "image_url": URL, "detail": "auto"}, {"type": "input_text", "text": QUESTION}]
    response = openai_client.responses.create(model=path, input=said(parts), max_output_tokens=8, temperature=0)
    assert response.output_text == expected.text
    assert response.usage.input_tokens_details.cached_tokens == expected.usage.prompt_tokens - 1


def test_anthropic(anthropic_client, server, path, expected):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}}
    reply = server.post("/v1/messages", {"model": path, "messages": said([image, TEXT]), **GREEDY})
    assert reply["content"][0]["text"] == expected.text
    counted = anthropic_client.messages.count_tokens(model=path, messages=said([image, TEXT]))
    assert counted.input_tokens == expected.usage.prompt_tokens


def test_ollama(ollama_client, model, path, expected):
    options = {"num_predict": 8, "temperature": 0}
    assert ollama_client.chat(path, said(QUESTION, images=[DATA]), options=options).message.content == expected.text
    assert ollama_client.generate(path, QUESTION, images=[DATA], options=options).response == expected.text
    raw = model.apply_template(QUESTION, images=DATA).replace("<image>", "[img-0]")
    assert (
        ollama_client.generate(path, raw, images=[DATA], raw=True, options=options).response.lstrip() == expected.text
    )
    crowded = [
        *said("?", images=[DATA] * 100),
        {"role": "assistant", "content": "Many."},
        *said(QUESTION, images=[DATA]),
    ]
    assert ollama_client.chat(path, crowded, options=options).message.content == expected.text
    assert "vision" in ollama_client.show(path).capabilities
    # Models in the user's Hugging Face cache are listed too.
    served = [each for each in ollama_client.list().models if not each.model.startswith("hf.co/")]
    assert len(served) > 1 and {each.model for each in served if "clip" in each.details.families} == {path}


def test_llama_server(server, model, path, expected):
    props = server.client.get("/props").json()
    assert props["modalities"]["vision"]
    text = model.apply_template(QUESTION, images=DATA).replace("<image>", props["media_marker"])
    body = {"prompt": {"prompt_string": text, "multimodal_data": [BASE64]}, "id_slot": 3, **GREEDY}
    assert server.post("/completion", body)["content"].lstrip() == expected.text
    assert "text alone" in server.refused(server.send("/slots/3?action=save", {"filename": "seen"}))


def test_refusals_over_http(server, path, file):
    def refused(route, **body):
        return server.refused(server.send(route, {"model": path, "max_tokens": 1} | body))

    text_only = str(tiny("llama").gguf)
    assert "cannot take images" in refused("/v1/chat/completions", model=text_only, messages=said([IMAGE_URL]))
    assert "not an image" in refused("/api/chat", messages=said("?", images=["AA=="]))
    assert "base64" in refused("/api/generate", prompt="?", images=[str(file)])
    assert "inline" in refused("/v1/responses", input=said([{"type": "input_image", "image_url": file.as_uri()}]))
    linked = {"type": "image", "source": {"type": "url", "url": "x"}}
    assert "base64 source" in refused("/v1/messages", messages=said([linked]))
