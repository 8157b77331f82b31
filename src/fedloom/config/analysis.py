"""The options of `analyze`."""

from typing import Self

from pydantic import model_validator

from fedloom.config.fields import Location, Options, flag, option


class AnalysisOptions(Options):
    """Analysing a run"""

    round: int | None = option(None, "N", "The round whose updates are shown. Default: the best.", ge=1)
    pairs: bool = option(False, "", "Also give the cosine between each two clients' updates in that round.")
    reach: float | None = option(
        None, "SCORE", "The rounds and bytes that it took to reach this validation score or perplexity.", gt=0
    )
    slope: bool = option(False, "", "Replay the best round: what does fitting its own rows cost a client's model?")
    mauve: bool = option(False, "", "How far the clients' texts overlap, with each other and with the test rows.")
    mauve_model: Location = option("openai-community/gpt2", "NAME|DIR", "The model whose features MAUVE compares.")
    mauve_rows: int = option(500, "N", "How many of a client's texts it takes, at most.", ge=2)
    most_clients: int = option(20, "N", "Of more clients, the slope and MAUVE take a seeded sample.", ge=1)

    @model_validator(mode="after")
    def _each_has_a_use(self) -> Self:
        uses = {"mauve_model": ["mauve"], "mauve_rows": ["mauve"], "most_clients": ["slope", "mauve"]}
        for key, users in uses.items():
            if not self.is_default(key) and not any(getattr(self, user) for user in users):
                raise ValueError(f"{flag(key)} is for {' or '.join(map(flag, users))}. Add that, or leave it out")
        return self
