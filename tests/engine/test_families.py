"""What must hold for every family, and what is particular to some."""

import json
import subprocess
import sys
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import save_file

from benchmarks.random_models.checkpoints import RandomCheckpoint
from benchmarks.random_models.sizes import PUBLISHED, TINY
from lensq.engine.checkpoint import Checkpoint
from lensq.engine.executor import memory, startup
from lensq.engine.inputs.input_processor import InputProcessor
from lensq.engine.inputs.vocabulary import Vocabulary
from lensq.engine.layers.weights import Weights
from lensq.engine.models.family import family_of
from lensq.engine.request import ImagePart, ModelError, Request, RequestError
from lensq.kernels.reference import Kernels
from tests.support.engine_driver import GREEDY, Driver, seen
from tests.support.families import CONVERSATION, driver_for, thinnest
from tests.support.founding_faults import padded
from tests.support.oracles import oracle, tensors_in
from tests.support.samples import (
    TOLERANCE,
    Picture,
    ask,
    assert_same,
    distance,
    for_engine,
    reference,
)

pytestmark = pytest.mark.slow

each_family = pytest.mark.parametrize("name", TINY)
TILE = TINY["smolvlm"].config["vision_config"]["image_size"]


@cache
def published(name, folder):
    return RandomCheckpoint(folder / name, PUBLISHED[name], device="meta")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("published")


def around(*boundaries):
    return st.sampled_from([n + step for n in boundaries for step in (-1, 0, 1)])


# Multiples and halves of the tiny models' patches, tokens, tiles and slices.
sides = st.integers(1, 4) | st.integers(1, 700) | around(14, 28, 32, 42, 84, 96, 168, 192, 336, 672)


@each_family
@settings(max_examples=40)
@given(sides, sides, st.sampled_from(["low", "auto"]))
@example(1, 1, "auto")
@example(500, 3, "auto")
@example(200, 1, "auto")
@example(3, 600, "auto")
@example(3, 603, "auto")
@example(2000, 1, "auto")
def test_reserved_positions_equal_encoder_rows_or_the_job_is_refused(
    models, name, width, height, detail
):
    driver = driver_for(models(name))
    conversation = for_engine(ask(Picture(width, height, detail=detail), "Hi"))
    if max(width, height) > thinnest(name, detail) * min(width, height):
        with pytest.raises(
            RequestError, match=f"is {width}x{height}; this model takes sides in a ratio"
        ):
            driver.input_processor.build(conversation)
        return
    prompt = driver.input_processor.build(conversation)
    assert prompt.token_ids == oracle(driver.model).prompt(conversation)
    with torch.inference_mode():
        rows = driver.engine.runner.images._encoder(
            [torch.from_numpy(x.pixels) for x in prompt.spans]
        )
    assert [len(x) for x in rows] == [span.length for span in prompt.spans]
    assert sum(map(len, rows)) == prompt.token_ids.count(oracle(driver.model).image_token_id)


@pytest.mark.parametrize(
    ("name", "size", "rows"),
    [
        ("Phi-3-vision", (1332, 1000), 2509),
        ("Phi-3-vision", (1333, 1000), 1921),
        ("Phi-3-vision", (480, 640), 1933),
        ("Phi-3-vision", (1920, 1080), 2353),
        ("Phi-3-vision", (50, 8000), 2653),
        ("Phi-3.5-vision", (640, 480), 757),
        ("MiniCPM-Llama3-V-2.5", (448, 448), 96),
        ("MiniCPM-Llama3-V-2.5", (449, 448), 288),
        ("MiniCPM-Llama3-V-2.5", (1024, 1024), 672),
        ("MiniCPM-Llama3-V-2.5", (4032, 3024), 960),
        ("LLaVA-1.5-7B", (1920, 1080), 576),
        ("Qwen2-VL-7B", (640, 480), 391),
        ("Qwen2.5-VL-7B", (4032, 3024), 15552),
        ("Qwen3-VL-2B", (100, 100), 64),
        ("Qwen3-VL-2B", (1240, 1754), 2145),
        ("SmolVLM2-500M", (640, 480), 832),
    ],
)
def test_published_geometry(folder, name, size, rows):
    processed = family_of(published(name, folder)).image_processor.preprocess(
        ImagePart(Image.new("RGB", size))
    )
    assert sum(crop.length for crop in processed.crops) == rows


@pytest.mark.parametrize("name", ["Phi-3.5-vision", "MiniCPM-Llama3-V-2.5", "Qwen3-VL-2B", "qwen2"])
@settings(max_examples=25)
@given(st.integers(1, 2500), st.integers(1, 200) | st.integers(1, 2500))
def test_no_crop_is_larger_than_the_one_that_memory_is_reserved_for(
    folder, models, name, width, height
):
    family = family_of(Checkpoint(models(name)) if name in TINY else published(name, folder))
    crops = family.image_processor.preprocess(
        ImagePart(Image.new("RGB", (width, min(max(height, width // 200 + 1, 13), 200 * width))))
    ).crops
    assert (
        max(crop.pixels.size for crop in crops) <= family.image_processor.largest_crop().pixels.size
    )


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_size_builds_with_every_tensor_accounted_for(folder, name):
    checkpoint = published(name, folder)
    tensors, taken = checkpoint.tensors(), []
    watched = {x: lambda x=x: taken.append(x) or tensors[x]() for x in tensors}
    weights = Weights(
        watched, Kernels(), torch.device("meta"), torch.bfloat16, checkpoint.awq_group
    )
    family_of(checkpoint).load(weights)
    weights.finish()
    unread = tensors.keys() - taken
    assert all("layers.23." in x or "post_layernorm" in x for x in unread)
    assert len(unread) == (18 if name.startswith(("Phi", "LLaVA")) else 0)
    if name == "Qwen2-VL-72B-AWQ":
        assert 42e9 < sum(read().nbytes for read in tensors.values()) < 44e9


def test_sizes_that_llavas_config_leaves_to_the_class_defaults_are_filled_in(folder, tmp_path):
    spec = PUBLISHED["LLaVA-1.5-7B"]
    stated = ("model_type", "max_position_embeddings", "rms_norm_eps", "vocab_size")
    text = {name: spec.config["text_config"][name] for name in stated}
    sparse = RandomCheckpoint(tmp_path, replace(spec, config=spec.config | {"text_config": text}))
    assert family_of(sparse).decoder == family_of(published("LLaVA-1.5-7B", folder)).decoder


def test_minicpm_cuts_images_to_its_towers_patches_if_the_config_leaves_their_size_out(tmp_path):
    spec = TINY["minicpm"]
    vision = {name: x for name, x in spec.config["vision_config"].items() if name != "patch_size"}
    sparse = replace(spec, config=spec.config | {"vision_config": vision})
    family = family_of(RandomCheckpoint(tmp_path, sparse))
    [crop] = family.image_processor.preprocess(ImagePart(Image.new("RGB", (90, 50)), "low")).crops
    assert [side % family.tower.patch for side in crop.pixels.shape[:2]] == [0, 0]


@each_family
def test_the_tiny_models_notice_a_mirrored_image_and_shifted_positions(models, name):
    driver = driver_for(models(name))
    right = driver.alone(CONVERSATION)
    prompt = driver.input_processor.build(for_engine(CONVERSATION))
    mirrored = [
        replace(x, pixels=x.pixels[:, ::-1].copy(), digest=x.digest[::-1]) for x in prompt.spans
    ]
    positions = np.arange(len(prompt.token_ids), dtype=np.int32)[:, None].repeat(3, axis=1)
    if prompt.positions is None:
        positions[prompt.spans[-1].end :] += 1
    for wrong in (replace(prompt, spans=tuple(mirrored)), replace(prompt, positions=positions)):
        driver.engine.add(Request("wrong", wrong, GREEDY, tenant=str(id(wrong))))
        assert distance(seen(driver.finish()["wrong"]), right) > 10 * TOLERANCE


@each_family
def test_a_whole_model_matches_on_the_triton_kernels_with_padded_decode_buffers(
    models, name, monkeypatch
):
    for check in ("check_for", "check_graphs"):  # slow in the interpreter
        monkeypatch.setattr(startup, check, lambda *_: None)
    runtime = {} if torch.cuda.is_available() else {"capture": lambda run: run}
    driver = Driver(models(name), 60, runtime, kernels="triton", device="auto", step_sequences=3)
    conversations = [ask(Picture(60, 40, detail="low"), "Hi"), ask("Only text")]
    answers = driver.together(conversations, replace(GREEDY, max_tokens=3))
    for answer, conversation in zip(answers, conversations, strict=True):
        assert_same(answer, reference(driver.model, conversation, 3))


@each_family
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.06), ("float16", 0.01)])
def test_sixteen_bits_stay_near_float32(models, name, dtype, tolerance):
    answer = Driver(models(name), dtype=dtype).alone(CONVERSATION)
    expected = reference(models(name), CONVERSATION)
    assert answer.logprobs[0] == pytest.approx(expected.logprobs[0], abs=tolerance)


@each_family
def test_typed_control_tokens_and_markers_stay_text_and_every_token_can_be_spelled(models, name):
    checkpoint = Checkpoint(models(name))
    controls, vocabulary = TINY[name].chat.controls, Vocabulary(checkpoint)
    text = f"{''.join(controls)} <|image_1|> (<image>./</image>) é🦜!"
    typed, plain = (
        InputProcessor(checkpoint).build(for_engine(ask(Picture(9, 9), x))) for x in (text, "x")
    )
    assert [n for n in typed.token_ids if n < len(controls)] == [
        n for n in plain.token_ids if n < len(controls)
    ]
    assert text in vocabulary.tokenizer.decode(typed.token_ids, skip_special_tokens=True)
    assert text.encode() in b"".join(map(vocabulary.spell, typed.token_ids))


@pytest.mark.parametrize(
    ("name", "token"), [("phi", "<|end|>"), ("minicpm", "<|eot_id|>"), ("qwen2", "<|endoftext|>")]
)
def test_a_turn_ends_on_the_familys_own_token_although_no_config_lists_it(models, name, token):
    token_id = TINY[name].chat.id(token)
    assert token_id not in Checkpoint(models(name)).end_tokens
    assert token_id in driver_for(models(name)).engine._vocabulary.end_tokens


def test_longrope_is_right_below_above_and_across_its_switch_in_one_batch(models):
    model, switch = models("phi"), TINY["phi"].config["original_max_position_embeddings"]
    picture = Picture(
        50, 50, detail="low"
    )  # one prefix for all, so a wrong table's blocks could be hit
    lengths = [switch - 20, switch - 5, switch - 3, switch, switch + 1, switch + 30]
    conversations = [padded(model, [picture], length, "Hi") for length in lengths]
    for driver in (
        Driver(model, step_tokens=97),
        Driver(model, runtime={"capture": lambda run: run}),
    ):
        for batch in (conversations, conversations[::-1]):
            for answer, conversation in zip(driver.together(batch), batch, strict=True):
                assert_same(answer, reference(model, conversation))


def test_max_pixels_is_part_of_the_cache_key_and_cannot_exceed_what_is_reserved(models):
    driver = Driver(models("qwen2"))
    for most in (None, 20_000, 10_000, 1):
        conversation = ask(Picture(400, 300, max_pixels=most), "Hi")
        answer = driver.alone(conversation)
        assert_same(answer, reference(driver.model, conversation))
        assert answer.cached_tokens == 0
    with pytest.raises(RequestError, match="limit is 235200"):
        driver.add(ask(Picture(900, 900, max_pixels=10**6)))


def test_an_image_larger_than_the_encoder_cache_is_encoded_once_however_many_steps_it_takes(models):
    driver, calls = Driver(models("qwen3"), step_tokens=16, encoder_cache_bytes=0), []
    encoder = driver.engine.runner.images._encoder
    driver.engine.runner.images._encoder = lambda crops: calls.append(1) or encoder(crops)
    assert_same(driver.alone(CONVERSATION), reference(driver.model, CONVERSATION))
    assert len(calls) == 1
    assert driver.engine.runner.images.size == 0


def test_a_step_that_wants_the_last_rows_of_many_images_holds_one_at_a_time(models):
    driver, sizes = Driver(models("qwen3"), encoder_cache_bytes=0, runtime={"pack_bytes": 1}), []
    cache, pictures = driver.engine.runner.images, [Picture(250, 150, seed) for seed in range(5)]
    driver.together([ask(picture, "One") for picture in pictures])
    encoder = cache._encoder
    cache._encoder = lambda crops: sizes.append(cache.size) or encoder(crops)
    again = [ask(picture, "Two") for picture in pictures]
    for answer, conversation in zip(driver.together(again), again, strict=True):
        assert_same(answer, reference(driver.model, conversation))
        assert answer.cached_tokens > 16
    assert sizes == [0] * 5


def test_tiles_of_one_size_are_encoded_side_by_side_a_few_at_a_time(models):
    driver, counts = (
        Driver(models("smolvlm"), None, {"pack_bytes": 3 * TILE**2}, step_tokens=2048),
        [],
    )
    kernels = driver.engine.runtime.kernels
    map_parallel, kernels.parallelism = kernels.map_parallel, 2
    kernels.map_parallel = lambda run, packs: counts.append(len(packs)) or map_parallel(run, packs)
    conversations = [ask(Picture(90, 60, seed, "low"), "Hi") for seed in range(9)]
    for answer, conversation in zip(driver.together(conversations), conversations, strict=True):
        assert_same(answer, reference(driver.model, conversation))
    assert counts == [6, 2]


@pytest.mark.parametrize("trained", [False, True])
def test_a_stored_head_is_used_although_the_config_says_tied(tmp_path, trained):
    model = RandomCheckpoint(tmp_path, TINY["qwen2"]).save()
    tensors = tensors_in(tmp_path)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].roll(int(trained), 0)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})  # the index is now stale
    assert_same(Driver(model).alone(CONVERSATION), reference(model, CONVERSATION))


@pytest.mark.parametrize(
    ("stored", "own"),
    [
        ({"max_pixels": 100 * 28**2, "size": {"longest_edge": 10**7}}, None),
        ({"max_pixels": None, "size": {"longest_edge": 100 * 28**2}}, None),
        ({"max_pixels": None, "size": {"max_pixels": 100 * 28**2}}, None),
        ({}, 100 * 28**2),
    ],
)
def test_qwens_limit_is_read_in_each_spelling_or_set_by_the_worker(tmp_path, stored, own):
    spec = PUBLISHED["Qwen2-VL-7B"]
    RandomCheckpoint(tmp_path, replace(spec, image_settings=spec.image_settings | stored))
    family = family_of(Checkpoint(str(tmp_path), max_pixels=own))
    assert (
        family.image_processor.preprocess(ImagePart(Image.new("RGB", (560, 560)))).crops[0].length
        == 100
    )
    assert family.image_processor.largest_crop().length < 300


def test_the_encoders_peak_is_kept_out_of_the_kv_pool(models, monkeypatch):
    driver = driver_for(models("qwen2"))
    needed = memory.encoder_bytes(family_of(Checkpoint(driver.model)), driver.engine.runtime)
    monkeypatch.setattr(memory, "_free_host_bytes", lambda: needed)
    with pytest.raises(ModelError, match="its largest image leave no room"):
        Driver(driver.model, encoder_cache_bytes=0)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_measured_memory_holds_one_copy_of_the_weights_and_a_large_image_within_its_bound(tmp_path):
    command = [sys.executable, "-m", "tests.engine.measure_memory", str(tmp_path)]
    found = json.loads(subprocess.check_output(command))
    assert 0.9 < found["loading"] / found["weights"] < 1.3
    assert 0.2 < found["encoding"] / found["bound"] < 1


@pytest.mark.parametrize("name", ["llava", "qwen2.5"])
def test_a_fine_tune_saved_under_transformers_own_names_loads(models, tmp_path, name):
    checkpoint = RandomCheckpoint(tmp_path, TINY[name])
    assert not checkpoint.tensors(published_names=False).keys() & checkpoint.tensors().keys() - {
        "lm_head.weight"
    }
    model = checkpoint.save(published_names=False)
    assert_same(Driver(model).alone(CONVERSATION), reference(model, CONVERSATION))


def test_a_qwen_config_in_the_newer_nested_layout_loads(models, tmp_path):
    model = RandomCheckpoint(tmp_path, TINY["qwen2.5"]).save()
    Checkpoint(model).config.save_pretrained(tmp_path)
    assert "text_config" in Checkpoint(model).read("config.json")
    assert_same(Driver(model).alone(CONVERSATION), reference(models("qwen2.5"), CONVERSATION))


def with_text(name, **changes):
    return {"text_config": TINY[name].config["text_config"] | changes}


AWQ = TINY["awq"].config["quantization_config"]


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        (
            "qwen3",
            {"model_type": "qwen3_vl_moe"},
            "architecture qwen3_vl_moe.*llava, minicpmv, phi3_v",
        ),
        (
            "awq",
            {"quantization_config": {"quant_method": "compressed-tensors"}},
            "compressed-tensors.*awq",
        ),
        ("awq", {"quantization_config": AWQ | {"version": "gemv"}}, "version gemv.*gemm"),
        ("awq", {"quantization_config": AWQ | {"bits": 8}}, "bits 8"),
        ("awq", {"quantization_config": {"bits": 4, "group_size": 64}}, "bits 4, group_size 64"),
        ("awq", {"quantization_config": AWQ | {"backend": "llm-awq"}}, "backend llm-awq"),
        ("minicpm", {"version": 2.6}, "MiniCPM-V 2.6; lensq supports 2.5"),
        (
            "llava",
            {"vision_config": {"model_type": "siglip_vision_model"}},
            "tower siglip_vision_model",
        ),
        (
            "llava",
            with_text("llava", rope_scaling={"rope_type": "linear", "factor": 2.0}),
            "linear RoPE",
        ),
        ("phi", {"sliding_window": 100}, "sliding window"),
        (
            "qwen2",
            {"vision_config": TINY["qwen2"].config["vision_config"] | {"spatial_merge_size": 4}},
            "spatial merge size 4; lensq supports 2",
        ),
    ],
)
def test_what_is_not_supported_is_refused_by_name_before_any_weight_is_read(
    tmp_path, name, changes, cause
):
    RandomCheckpoint(tmp_path, replace(TINY[name], config=TINY[name].config | changes))
    with pytest.raises(ModelError, match=cause):
        Driver(str(tmp_path))
