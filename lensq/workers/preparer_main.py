"""The child that prepares jobs for the engine."""

from lensq.engine.checkpoint import Checkpoint
from lensq.engine.trial_prompt import checked_prompter
from lensq.workers.child import Parent
from lensq.workers.errands import serve


def main() -> None:
    parent = Parent()
    choice = parent.receive()
    with parent.loading(choice.model):
        prompter = checked_prompter(Checkpoint(*choice.source))
    serve(parent, prompter.build)


if __name__ == "__main__":
    main()
