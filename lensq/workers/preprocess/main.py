"""The child that prepares jobs for the engine."""

from lensq.engine.checkpoint import Checkpoint
from lensq.engine.inputs.trial_prompt import checked_input_processor
from lensq.workers.child import Parent
from lensq.workers.preprocess.tasks import serve


def main() -> None:
    parent = Parent()
    choice = parent.receive()
    with parent.loading(choice.model):
        input_processor = checked_input_processor(Checkpoint(*choice.source))
    serve(parent, input_processor.build)


if __name__ == "__main__":
    main()
