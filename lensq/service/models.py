"""Which served model a request, or a batch's row, asks for."""

from lensq.infra.settings import Settings
from lensq.protocol.errors import JobError
from lensq.protocol.recipe import Recipe
from lensq.protocol.row import BatchRow


def served_model(settings: Settings, asked: str | None) -> str:
    if found := settings.served(asked):
        return found
    served = ", ".join(settings.models)
    raise JobError("model_not_found", f"that model is not served; try {served}", "model")


class SingleModelCheck:
    """Refuses each row that asks for an unknown model, or for another than the rows before it."""

    def __init__(self, settings: Settings, recipe: Recipe | None) -> None:
        self._settings, self._recipe = settings, recipe
        self.model: str | None = None

    def __call__(self, row: BatchRow) -> BatchRow:
        if row.problem:
            return row
        asked = next((x.model for x in (row.body, self._recipe) if x and x.model), None)
        try:
            model = served_model(self._settings, asked)
        except JobError as error:
            return row.refused(error)
        self.model = self.model or model
        if model != self.model:
            message = f"a batch runs on one model, and an earlier row asks for {self.model}"
            return row.refused(JobError("mismatched_model", message))
        return row
