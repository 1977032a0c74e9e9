"""`lensq up`, called through OpenAI's SDK."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Literal

import openai
import pydantic
import pytest

import lensq
from benchmarks.random_models.chats import QWEN
from benchmarks.random_models.checkpoints import RandomCheckpoint
from benchmarks.random_models.sizes import TINY
from examples.local_service import local_service
from lensq.engine.checkpoint import Checkpoint
from lensq.protocol.format_hint import label_hint, schema_hint
from tests.support.founding_faults import STEP_TOKENS, FoundingFaults, blocks_for, kv_bytes_for
from tests.support.samples import (
    TOKENS,
    Picture,
    Seen,
    ask,
    assert_same,
    data_url,
    encoded,
    for_api,
    reference,
)

pytestmark = pytest.mark.slow

GREEDY = {"max_tokens": TOKENS, "logprobs": True, "top_logprobs": 5}
EXTRAS = {"ignore_eos": True, "return_token_ids": True}
TENANTS = {
    "acme": {"api_keys": ["acme-key"], "s3_prefixes": ["s3://sdk-photos/acme"]},
    "other": {"api_keys": ["other-key"]},
}
SIMPLE = ask(Picture(120, 80), "What is this?")
PLAIN = {"max_tokens": None, "logprobs": None, "top_logprobs": None}
THINKING = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }} {% for part in turn.content %}"
    "{{ part.text or '<|vision_start|><|image_pad|><|vision_end|>' }}{% endfor %}<|im_end|>"
    "{% endfor %}<|im_start|>assistant <think>{% if enable_thinking is false %}</think>{% endif %}"
)


class Server:
    def __init__(self, api, model):
        self.api, self.model = api, model
        api.headers["Authorization"] = "Bearer acme-key"
        self.client = openai.OpenAI(
            base_url=f"{api.base_url}/v1", api_key="acme-key", _strict_response_validation=True
        )

    def complete(self, conversation, **options):
        options = {"model": self.model, "extra_body": EXTRAS, **GREEDY, **options}
        return self.client.chat.completions.create(messages=for_api(conversation), **options)

    def alone(self, conversation):
        return seen(self.complete(conversation))

    def together(self, conversations):
        with ThreadPoolExecutor(len(conversations)) as threads:
            return list(threads.map(self.alone, conversations))


def seen(completion):
    [choice], usage = completion.choices, completion.usage
    assert usage.prompt_tokens == len(completion.prompt_token_ids)
    assert usage.completion_tokens == TOKENS
    logprobs = [[x.logprob for x in token.top_logprobs] for token in choice.logprobs.content]
    cached = usage.prompt_tokens_details.cached_tokens
    return Seen(completion.prompt_token_ids, choice.token_ids, logprobs, cached)


@contextmanager
def serving(model, **env):
    env["LENSQ_TENANTS"] = json.dumps(TENANTS)
    with local_service("--model", model, "--dtype", "float32", env=env) as api:
        yield Server(api, model)


@pytest.fixture(scope="module")
def small(tiny, s3):
    with serving(tiny) as server:
        yield server


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """A thinking model whose publisher chose a repetition penalty. It is served with no drafts."""
    chat = replace(QWEN, controls=(*QWEN.controls, "<think>", "</think>"), template=THINKING)
    folder = tmp_path_factory.mktemp("thinker")
    model = RandomCheckpoint(folder, replace(TINY["qwen3"], chat=chat)).save()
    config = Path(model, "generation_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"repetition_penalty": 5}))
    with serving(model, LENSQ_DRAFTS="false") as server:
        yield server


class TestThroughTheSdk(FoundingFaults):
    @pytest.fixture(scope="class", params=[*TINY, "real"])
    @classmethod
    def server(cls, request, models):
        model = models(request.param)
        room, step = str(kv_bytes_for(model)), str(STEP_TOKENS)
        with serving(model, LENSQ_KV_CACHE_BYTES=room, LENSQ_STEP_TOKENS=step) as server:
            yield server

    def test_what_the_pool_cannot_hold_is_refused(self, server):
        tokens = 16 * blocks_for(server.model)
        with pytest.raises(openai.BadRequestError, match=f"KV cache holds {tokens}"):
            server.alone(ask("7" * tokens))

    def test_max_pixels_is_honoured_or_refused_by_name(self, server):
        def complete(whole=None, own=None):
            [message] = for_api(SIMPLE)
            message["content"][0]["max_pixels"] = own
            body = {"messages": [message], "max_pixels": whole, **EXTRAS}
            return seen(server.complete(SIMPLE, extra_body=body))

        if "qwen" not in Checkpoint(server.model).read("config.json")["model_type"]:
            with pytest.raises(openai.BadRequestError, match="no max_pixels"):
                complete(5000)
            return
        expected = reference(server.model, ask(Picture(120, 80, max_pixels=5000), SIMPLE[0][2]))
        assert len(complete().prompt_token_ids) > len(expected.prompt_token_ids)
        assert_same(complete(whole=5000), expected)
        assert_same(complete(whole=10**6, own=5000), expected)


def test_each_bad_job_fails_with_its_cause_while_its_neighbours_finish(small):
    jpeg = data_url(encoded(Picture(200, 200).image(), "JPEG"))
    bad = {
        "image is damaged: image file is truncated": ask({"url": jpeg[:-100]}, "Hi"),
        "content[1]: the file is not an image": ask(Picture(9, 9), {"url": data_url(b"text")}),
        "but the model's context holds 2048": ask("#" * 2100),
        "and the model's context is 2048": ask(*[Picture(9, 9)] * 7),
    }
    good = [ask(Picture(100, 60, seed), "Hi") for seed in range(4)]
    mixed = [x for pair in zip(bad.values(), good, strict=True) for x in pair]
    with ThreadPoolExecutor(len(mixed)) as threads:
        outcomes = [threads.submit(small.alone, conversation) for conversation in mixed]
    for cause, outcome in zip(bad, outcomes[::2], strict=True):
        assert isinstance(outcome.exception(), openai.BadRequestError)
        assert cause in outcome.exception().body["message"]
    for conversation, outcome in zip(good, outcomes[1::2], strict=True):
        assert_same(outcome.result(), reference(small.model, conversation))


def test_a_job_gives_the_same_completion_and_a_failed_job_its_error(small):
    def job(conversation):
        body = {"messages": for_api(conversation), **GREEDY, **EXTRAS}
        return small.api.post("/v1/jobs", json=body, headers={"Prefer": "wait=120"}).json()

    done, failed = job(SIMPLE), job(ask({"url": data_url(b"")}))
    completion = openai.types.chat.ChatCompletion.model_validate(done["result"])
    assert_same(seen(completion), reference(small.model, SIMPLE))
    assert done["status"] == "completed"
    assert completion.id == done["id"]
    assert (done["error"]) is None
    assert failed["status"] == "failed"
    assert failed["error"]["code"] == "unsupported_image"


def test_an_s3_image_is_read_as_it_is_now_and_only_by_its_tenant(small, s3):
    s3.create_bucket(Bucket="sdk-photos")
    by_url = ask({"url": "s3://sdk-photos/acme/a b.png"}, "Hi")
    with pytest.raises(openai.BadRequestError, match="NoSuchKey"):
        small.alone(by_url)
    for picture in (Picture(90, 70, 1), Picture(90, 70, 2)):
        s3.put_object(Bucket="sdk-photos", Key="acme/a b.png", Body=picture.png())
        assert_same(small.alone(by_url), reference(small.model, ask(picture, "Hi")))
    with pytest.raises(openai.PermissionDeniedError):
        small.complete(by_url, extra_headers={"Authorization": "Bearer other-key"})


def test_tenants_do_not_share_a_cache(small):
    small.alone(SIMPLE)
    other = small.complete(SIMPLE, extra_headers={"Authorization": "Bearer other-key"})
    assert seen(other).cached_tokens == 0
    assert small.alone(SIMPLE).cached_tokens > 0


def test_sampling_parameters_reach_the_engine(small):
    def tokens(**options):
        return small.complete(SIMPLE, **options).choices[0].token_ids

    greedy = reference(small.model, SIMPLE).token_ids
    assert tokens() == tokens(seed=1) == tokens(temperature=2, top_p=0) == greedy
    assert tokens(temperature=1, seed=1) == tokens(temperature=1, seed=1) != greedy
    assert tokens(top_p=0.9, seed=1) == tokens(top_p=0.9, temperature=1, seed=1) != greedy
    assert tokens(max_tokens=None, max_completion_tokens=2) == greedy[:2]


def test_a_stop_string_ends_the_answer_and_extras_come_only_on_request(small):
    varied = {"max_tokens": 60, "temperature": 1, "seed": 1}
    whole = small.complete(SIMPLE, **varied).choices[0].message.content
    stop = next(character for character in whole if character.isascii())
    plain = small.complete(
        SIMPLE,
        **varied,
        stop=stop,
        logprobs=None,
        top_logprobs=None,
        extra_body={"ignore_eos": True},
    )
    [choice] = plain.choices
    assert choice.message.content == whole.partition(stop)[0]
    assert choice.finish_reason == "stop"
    assert (choice.logprobs) is None
    assert choice.model_extra == {}
    assert plain.model_extra == {}
    assert choice.message.model_extra == {}


class Finding(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    name: str | None = pydantic.Field(default=None, max_length=8)
    sure: bool


def test_parse_gives_a_model_whose_message_can_go_back_into_the_history(small):
    def parse(messages, **options):
        return small.client.chat.completions.parse(
            model=small.model, messages=messages, response_format=Finding, **options
        )

    [choice] = parse(for_api(SIMPLE)).choices
    assert isinstance(choice.message.parsed, Finding)
    history = [*for_api(SIMPLE), choice.message, *for_api(ask("And now?"))]
    assert [type(x.message.parsed) for x in parse(history, n=2).choices] == [Finding] * 2
    with pytest.raises(openai.LengthFinishReasonError) as cut:
        parse(for_api(SIMPLE), max_tokens=3)
    assert cut.value.completion.choices[0].length_reason == "max_tokens"


def test_json_objects_labels_bias_and_loops_reach_the_engine_and_bad_schemas_do_not(small):
    def choice(**body):
        return small.complete(SIMPLE, **PLAIN, extra_body=body).choices[0]

    tokenizer = Checkpoint(small.model).tokenizer
    brace, letter = (str(tokenizer.convert_tokens_to_ids(x)) for x in "}a")
    empty = choice(response_format={"type": "json_object"}, logit_bias={brace: 100})
    assert json.loads(empty.message.content) == {}
    assert empty.finish_reason == "stop"
    labelled = choice(labels=["cat", "dog"])
    assert labelled.message.content == max(labelled.labels, key=labelled.labels.get)
    assert labelled.labels["cat"] + labelled.labels["dog"] == pytest.approx(1)
    looped = choice(logit_bias={letter: 100})
    assert looped.message.content == "a" * 416
    assert looped.length_reason == "repetition"
    varied = choice(logit_bias={letter: 100}, repetition_penalty=2, max_tokens=3, top_k=1)
    assert varied.message.content == "aaa"
    assert varied.length_reason == "max_tokens"
    bad = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"items": "bar"}}}
    with pytest.raises(openai.BadRequestError, match="#/items must be a schema"):
        choice(response_format=bad, stream=True)


def test_a_streamed_chat_with_images_in_its_history_equals_the_awaited_one(small):
    chat = (*SIMPLE, ("assistant", ""), ("user", Picture(50, 70), "And this?"))
    options = {"max_tokens": 150, "n": 2, "seed": 4, "stop": ["zq", "猫"], "tool_choice": "auto"}
    whole = small.complete(chat, **options)
    *chunks, last = small.complete(
        chat, **options, stream=True, stream_options={"include_usage": True}
    )
    for choice in whole.choices:
        own = [x.choices[0] for x in chunks if x.choices[0].index == choice.index]
        assert own[0].delta.role == "assistant"
        assert len(own) > 10
        assert "".join(x.delta.content or "" for x in own) == choice.message.content
        spelled = [token.bytes for x in own if x.logprobs for token in x.logprobs.content]
        assert spelled == [token.bytes for token in choice.logprobs.content]
        assert [x.finish_reason for x in own if x.finish_reason] == [choice.finish_reason]
        assert own[-1].token_ids == choice.token_ids
    assert last.choices == []
    assert last.usage.total_tokens == whole.usage.total_tokens
    assert whole.usage.completion_tokens == sum(len(x.token_ids) for x in whole.choices)
    assert whole.choices[0].token_ids != whole.choices[1].token_ids


def test_a_prediction_is_counted_in_every_interface_and_never_changes_the_answer(small):
    letter = str(Checkpoint(small.model).tokenizer.convert_tokens_to_ids("a"))
    asked = {"model": small.model, "messages": for_api(SIMPLE), "max_tokens": 12}
    asked["logit_bias"] = {letter: 100}

    def guess(content):
        return asked | {"prediction": {"type": "content", "content": content}}

    def counts(completion):
        assert all(choice.message.content == "a" * 12 for choice in completion.choices)
        details = completion.usage.completion_tokens_details
        return details and (details.accepted_prediction_tokens, details.rejected_prediction_tokens)

    create, good = small.client.chat.completions.create, guess("a" * 12 + "bcd")
    assert "completion_tokens_details" not in create(**asked).usage.to_dict()
    assert counts(create(**good)) == (12, 3)
    assert counts(create(**guess([{"type": "text", "text": "a" * 6}] * 2), n=2)) == (24, 0)
    assert counts(create(**guess("b" * 70_000))) == (0, 16_384)
    assert counts(create(**guess(""))) == (0, 0)
    *_, last = create(**good, stream=True, stream_options={"include_usage": True})
    assert counts(last) == (12, 3)
    with lensq.Client(str(small.api.base_url), "acme-key") as client:
        [row] = client.submit_batch([{"custom_id": "a", "body": good}]).results()
        job = client.submit(SIMPLE[0][1].png(), max_tokens=1, prediction="bcd").wait()
    assert counts(row.response) == (12, 3)
    assert sum(dict(job.response.usage.completion_tokens_details).values()) == 3
    with pytest.raises(openai.BadRequestError, match=r"prediction\.content"):
        create(**guess(for_api(SIMPLE)[0]["content"]))


class Bill(pydantic.BaseModel):
    paid: bool = pydantic.Field(description="Whether it has a stamp")


def test_labels_and_described_fields_are_told_to_the_model_unless_format_hint_is_off(small):
    def prompt(**body):
        return small.complete(
            SIMPLE, **PLAIN, extra_body={"return_token_ids": True, **body}
        ).prompt_token_ids

    def told(ending):
        hinted = ask(SIMPLE[0][1], SIMPLE[0][2] + ending)
        return reference(small.model, hinted).prompt_token_ids

    def form(model):
        return {"type": "json_schema", "json_schema": {"schema": model.model_json_schema()}}

    bare, fields = told(""), schema_hint(Bill.model_json_schema()).small[0].after
    assert prompt(labels=["cat", "dog"]) == told("\n" + label_hint(("cat", "dog")).text) != bare
    assert prompt(response_format=form(Bill)) == told(fields) != bare
    assert prompt(labels=["cat", "dog"], format_hint=False) == bare
    assert prompt(response_format=form(Bill), format_hint=False) == bare
    assert prompt(response_format=form(Finding)) == bare


def test_labels_have_their_coverage_in_any_spelling_and_in_a_stream(small):
    def complete(*labels, **options):
        return small.complete(SIMPLE, **PLAIN, **options, extra_body={"labels": labels})

    [plain], [formal] = complete("cat", "dog").choices, complete("Cat.", "Dog.").choices
    assert 0 < plain.label_coverage < 1
    assert formal.labels["Cat."] == pytest.approx(plain.labels["cat"], abs=1e-3)
    *_, last = complete("cat", "dog", stream=True)
    assert last.choices[0].label_coverage == pytest.approx(plain.label_coverage, rel=1e-3)


def test_every_answer_and_chunk_has_its_models_fingerprint(small, thinker):
    own = small.complete(SIMPLE).system_fingerprint
    assert {x.system_fingerprint for x in small.complete(SIMPLE, stream=True)} == {own}
    assert own.startswith("fp_")
    assert thinker.complete(SIMPLE).system_fingerprint not in (own, None)


def test_markup_tokens_stay_in_the_text_unless_they_are_to_be_skipped(small):
    markup = "<global-img>"
    bias = {str(Checkpoint(small.model).tokenizer.convert_tokens_to_ids(markup)): 100}

    def text(**body):
        completion = small.complete(SIMPLE, max_tokens=2, logit_bias=bias, extra_body=body)
        return completion.choices[0].message.content

    assert text() == markup * 2
    assert text(skip_special_tokens=True) == ""


def test_without_max_tokens_an_answer_may_fill_the_context(small):
    endless = {"ignore_eos": True, "stop_on_repetition": False}
    completion = small.complete(ask("Hi"), **PLAIN, extra_body=endless)
    assert completion.usage.completion_tokens > 1024
    assert completion.choices[0].length_reason == "context"


def test_the_checkpoints_repetition_penalty_applies_unless_the_request_has_one(thinker):
    def tokens(**body):
        return (
            thinker.complete(SIMPLE, max_tokens=40, extra_body=EXTRAS | body).choices[0].token_ids
        )

    assert tokens() == tokens(repetition_penalty=5) != tokens(repetition_penalty=1)


def test_with_drafts_off_a_prediction_counts_nothing(thinker):
    prediction = {"type": "content", "content": "abc"}
    details = thinker.complete(SIMPLE, prediction=prediction, extra_body={}).usage.to_dict()
    assert details["completion_tokens_details"] == {
        "accepted_prediction_tokens": 0,
        "rejected_prediction_tokens": 0,
    }


def test_reasoning_is_kept_apart_in_streams_too_and_the_template_can_turn_it_off(thinker):
    letter, close = Checkpoint(thinker.model).tokenizer.convert_tokens_to_ids(["a", "</think>"])
    # Each "a" makes the next less likely, so the reasoning ends after a few.
    steered = {"logit_bias": {str(letter): 100, str(close): 90}, "frequency_penalty": 2}

    def complete(stream=False, **body):
        body |= {"repetition_penalty": 1, "return_token_ids": True}
        return thinker.complete(SIMPLE, max_tokens=12, **steered, stream=stream, extra_body=body)

    [choice] = complete().choices
    assert choice.message.reasoning_content == "a" * choice.token_ids.index(close) != ""
    assert "a" in choice.message.content
    deltas = [x.choices[0].delta.to_dict() for x in complete(stream=True)]
    for name in ("reasoning_content", "content"):
        assert "".join(x.get(name, "") for x in deltas) == getattr(choice.message, name)
    history = [*for_api(SIMPLE), choice.message, *for_api(ask("And now?"))]
    later = thinker.client.chat.completions.create(
        model=thinker.model, messages=history, max_tokens=1
    )
    assert later.choices[0].length_reason == "max_tokens"
    [direct] = complete(chat_template_kwargs={"enable_thinking": False}).choices
    assert direct.message.model_extra == {}
    assert direct.message.content[0] == "a"
    with pytest.raises(openai.BadRequestError, match=r"chat_template_kwargs\.enable_thinkng"):
        complete(chat_template_kwargs={"enable_thinkng": True})
