"""The page in headless Chromium."""

import json

import pytest
from playwright.sync_api import expect

import lensq
from tests.support.browser import CHROMIUM, chromium
from tests.support.documents import pdf_of
from tests.support.samples import Picture
from tests.support.service import FLAG, IDLE

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not CHROMIUM, reason="there is no chromium on PATH"),
]
expect.set_options(timeout=60_000)

MARKUP = "<b id=x>bold &amp;"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, service):
    """As on a phone. It must raise no error, break no policy and call nobody else."""
    with browser.new_context(viewport={"width": 360, "height": 700}) as context:
        page, errors, said, urls = context.new_page(), [], [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: said.append(message))
        page.on("request", lambda request: urls.append(request.url.removeprefix("blob:")))
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        assert not page.locator("#x").count()
    assert errors + [x for x in said if x.type == "error" and "status of 40" not in x.text] == []
    assert all(url.startswith((service.url, service.keyed_url)) for url in urls)


def press(page, name):
    page.get_by_role("button", name=name).first.click()


def test_a_batch_shows_pictures_beside_answers_a_screenful_at_a_time(page, client):
    rows = [{"custom_id": f"a/{MARKUP * 9}{n}", "image": Picture(16, 8).png()} for n in range(60)]
    rows.append({"custom_id": "notes.txt", "image": b"text"})
    schema, named = {"const": {MARKUP: MARKUP}}, {"name": MARKUP}
    client.submit_batch(rows, prompt=MARKUP, schema=schema, detail="low", metadata=named)
    drawn = []
    page.on("request", lambda request: drawn.append("/thumbnail" in request.url))
    policy = page.goto(client.url).headers["content-security-policy"]
    assert policy.startswith("default-src 'none'; script-src 'self';")
    page.get_by_role("link", name=MARKUP).click()
    expect(page.locator("h1")).to_have_text(f"{MARKUP}Completed")
    expect(page.locator(".row dd")).to_have_text([MARKUP] * 48)
    expect(page.locator(".row img").first).to_have_js_property("naturalWidth", 16)
    assert 0 < sum(drawn) < 24
    press(page, "Show more")
    expect(page.locator(".row")).to_have_count(60)
    assert len(set(page.locator(".row .name").all_text_contents())) == 60
    press(page, "Open a/")
    expect(page.locator("dialog .asked")).to_have_text(MARKUP)
    expect(page.locator("dialog img")).to_have_js_property("naturalWidth", 16)
    press(page, "Close")
    page.get_by_role("button", name="Failed 1").click()
    expect(page.locator(".row")).to_contain_text(["No picturenotes.txtthe file is not an image"])


def test_a_key_is_asked_for_and_a_batch_that_waits_can_be_cancelled_and_retried(page, service):
    client = lensq.Client(service.keyed_url, "key")
    batch = client.submit_batch([Picture(16, 8).png()], model=IDLE, metadata={"name": "stuck"})
    page.goto(f"{client.url}/#/{batch.id}")
    page.get_by_label("API key").fill("wrong")
    press(page, "Continue")
    expect(page.get_by_text("That key was not accepted")).to_be_visible()
    page.get_by_label("API key").fill("key")
    press(page, "Continue")
    expect(page.locator("h1")).to_contain_text("Waiting for a worker")
    page.on("dialog", lambda question: question.accept())
    press(page, "Cancel")
    expect(page.locator(".row")).to_contain_text(["cancelled before this row ran"])
    expect(page.locator(".row img")).to_have_js_property("naturalWidth", 16)
    press(page, "Retry failed rows")
    expect(page.locator("h1")).to_contain_text("Retry of stuck")
    press(page, "Forget key")
    expect(page.get_by_label("API key")).to_be_visible()


def test_a_dropped_document_gets_an_answer_in_each_form(page, client):
    page.goto(f"{client.url}/#/try")
    press(page, "Ask")
    expect(page.locator(".result")).to_have_text("Choose an image first.")
    dropped = page.evaluate_handle(
        """([name, text]) => {
            const dropped = new DataTransfer();
            dropped.items.add(new File([text], name));
            return dropped;
        }""",
        [MARKUP, (pdf := pdf_of("")).decode()],
    )
    page.dispatch_event(".drop", "drop", {"dataTransfer": dropped})
    expect(page.locator(".preview img")).to_have_js_property("naturalWidth", 1024)
    page.get_by_label("Detail").select_option("low")
    shares = client.submit(pdf, labels=[MARKUP, "b"], detail="low").wait().labels
    for form, given, said in [
        ("labels", f"{MARKUP}\n\nb ", f"{MARKUP}{shares[MARKUP]:.1%}"),
        ("schema", "{", "The schema is not JSON"),
        ("schema", json.dumps(FLAG), "tokens in"),
        ("schema", json.dumps({"const": MARKUP}), f'"{MARKUP}"'),
    ]:
        page.get_by_label("Answer").first.select_option(form)
        page.locator("textarea.code").fill(given)
        press(page, "Ask")
        expect(page.locator(".result")).to_contain_text(said)


def test_reasoning_low_coverage_and_the_reason_for_a_cut_are_shown(page, client):
    page.goto(client.url)
    choice = {"message": {"content": "a", "reasoning_content": MARKUP}, "labels": {"a": 1, "b": 0}}
    cut = {"message": {"content": "b"}, "finish_reason": "length", "length_reason": "context"}
    page.evaluate(
        """async (choices) => {
            const { answer } = await import("/page/answer.js");
            const { h } = await import("/page/dom.js");
            document.body.append(h("div.shown", answer({ choices }, false)));
        }""",
        [choice | {"label_coverage": 0.125}, choice | {"label_coverage": 0.5}, cut],
    )
    page.get_by_text("Reasoning").first.click()
    expect(page.locator(".shown .reasoning p").first).to_be_visible()
    expect(page.locator(".shown .reasoning p").first).to_have_text(MARKUP)
    expect(page.locator(".shown .note")).to_contain_text(["under 13%"])
    expect(page.locator(".shown .note")).to_have_count(1)
    expect(page.locator(".shown .cut")).to_have_text("Cut off: the context had no room left")
