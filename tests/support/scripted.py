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

        def run(plan, _):
            self.rows += len(plan)
            chances = torch.full((len(plan), vocabulary.size), 1e-20, dtype=torch.float64)
            for row, scheduled in zip(chances, plan, strict=True):
                sequence = scheduled.sequence
                said = tuple(sequence.token_ids[len(sequence.request.prompt.token_ids) :])
                for tokens, chance in answers.items():
                    if tokens[: len(said)] == said and len(tokens) > len(said):
                        row[tokens[len(said)]] += chance
            return chances.log().float()

        self.engine.runner.run = run
        return self
