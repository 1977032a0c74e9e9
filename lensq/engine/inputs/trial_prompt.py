"""Build one prompt at start, to refuse a checkpoint whose tokenizer or template fails every row."""

from PIL import Image

from lensq.engine.checkpoint import RESTORE_TOKENIZER, Checkpoint
from lensq.engine.inputs.input_processor import InputProcessor
from lensq.engine.request import ImagePart, Message, ModelError, Prompt, RequestError

QUESTION = "What is in the picture?"


def checked_input_processor(checkpoint: Checkpoint) -> InputProcessor:
    """One that has built a prompt with an image and a question. Raises `ModelError`."""
    input_processor = InputProcessor(checkpoint)
    picture = ImagePart(Image.new("RGB", (64, 64)), detail="low")
    try:
        prompt = input_processor.build([Message("user", [picture, QUESTION])])
    except RequestError as error:
        if error.code != "invalid_messages":
            raise ModelError(f"{checkpoint.name} cannot take one small image: {error}") from error
        raise ModelError(
            f"the chat template of {checkpoint.name} cannot take an image and a question "
            f"({error}). It may be a template for text only; copy chat_template.json or "
            "chat_template.jinja from the vision model that this one was made from"
        ) from error
    if fault := _tokenizer_fault(checkpoint, prompt):
        raise ModelError(f"the tokenizer of {checkpoint.name} {fault}; {RESTORE_TOKENIZER}")
    return input_processor


def _tokenizer_fault(checkpoint: Checkpoint, prompt: Prompt) -> str | None:
    """transformers builds a tokenizer from whichever of its files are there, without complaint."""
    tokenizer, config = checkpoint.tokenizer, checkpoint.read("config.json")
    if QUESTION not in tokenizer.decode(prompt.token_ids):
        return "loses a prompt's text, so its vocabulary is missing or incomplete"
    if len(tokenizer.tokenize(QUESTION)) >= len(QUESTION):
        return "splits text into single characters, so its merges are missing"
    if not prompt.spans:
        return "has no token for an image"
    found = prompt.token_ids[prompt.spans[0].start]
    expected = config.get("image_token_id", config.get("image_token_index"))
    if expected not in (None, found):
        return f"gives the image token the id {found}, but config.json says {expected}"
    return None
