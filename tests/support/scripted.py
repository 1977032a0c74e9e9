"""An engine whose model gives a few chosen answers, each with its chosen odds."""

import torch

from tests.support.engine_driver import Driver


class ScriptedDriver(Driver):
    def script(self, odds):
        """From each whole answer to its odds. Other tokens get next to none."""
        vocabulary = self.engine.vocabulary
        end, encode = min(vocabulary.end_tokens), vocabulary.tokenizer.encode
        answers = {(*encode(x, add_special_tokens=False).ids, end): p for x, p in odds.items()}
        self.rows = 0

        plan, planned = self.scheduler.plan, []

        def watched_plan():
            planned[:] = (output := plan()).items()
            return output

        def logits(rows):
            self.rows += len(rows)
            chances = torch.full((len(rows), vocabulary.size), 1e-20, dtype=torch.float64)
            for own, row in zip(chances, rows, strict=True):
                sequence, scheduled = planned[row.scheduled]
                known = sequence.token_ids[len(sequence.request.prompt.token_ids) :]
                said = (*known, *scheduled.drafts[: row.depth])
                for tokens, chance in answers.items():
                    if tokens[: len(said)] == said and len(tokens) > len(said):
                        own[tokens[len(said)]] += chance
            return chances.log().float()

        self.scheduler.plan, self.engine.runner.logits = watched_plan, logits
        self.engine.runner.submit = lambda plan: None
        return self
