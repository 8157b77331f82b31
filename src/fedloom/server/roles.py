"""Which clients take part, and how."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from fedloom import seeds
from fedloom.config import Config
from fedloom.config.client_names import find_clients
from fedloom.errors import FedloomError
from fedloom.protocol.messages import Description
from fedloom.server.dedup import deduplicate_clients
from fedloom.server.federation import ClientGroup

TRAINS, TOO_SMALL, UNSEEN, EXCLUDED = "trains", "too_small", "unseen", "excluded"


@dataclass(frozen=True)
class Roster:
    roles: dict[str, str]
    described: dict[str, Description]
    counted: dict[str, Description] = field(default_factory=dict)  # those whom --dedup covers, as it left them

    def having(self, *roles: str) -> dict[str, Description]:
        return {name: each for name, each in self.described.items() if self.roles[name] in roles}

    def members(self) -> dict[str, Description]:
        """The clients as the rounds see them. One that is too small is validated and tested, and that is all."""
        members = self.having(TRAINS, TOO_SMALL) | self.counted
        for name, each in self.having(TOO_SMALL).items():
            rows, tokens = each.rows | {"train": 0}, each.tokens | {"train": 0}
            members[name] = Description(rows, tokens, [0] * len(each.labels), examples=0)
        return members


def enrol_clients(config: Config, clients: ClientGroup, counting: Collection[str] | None = None) -> Roster:
    """Give each client its part. Under --dedup, those in `counting`, or all, then count their duplicates."""
    roster = Roster(assign_roles(config, clients.described), clients.described)
    if config.dedup == "none":
        return roster
    among = clients.described if counting is None else counting
    members, covered = deduplicate_clients(ClientGroup(clients.runtime, roster.members()), among)
    return replace(roster, counted={name: members.described[name] for name in covered})


def assign_roles(config: Config, described: dict[str, Description]) -> dict[str, str]:
    roles = {name: TRAINS if each.rows["train"] >= config.min_rows else TOO_SMALL for name, each in described.items()}
    roles |= dict.fromkeys(find_clients("--exclude", config.exclude, described), EXCLUDED)
    present = [name for name, role in roles.items() if role != EXCLUDED]
    if len(config.unseen) == 1 and config.unseen[0] not in described and re.fullmatch(r"0?\.\d+", config.unseen[0]):
        share = float(config.unseen[0])
        unseen = seeds.sample(present, max(round(share * len(present)), int(share > 0)), config.seed, "unseen")
    else:
        unseen = find_clients("--unseen", config.unseen, described)
    for name in unseen:
        if roles[name] == EXCLUDED:
            raise FedloomError(f"--exclude and --unseen both name {name!r}. Leave it out of one.")
        roles[name] = UNSEEN
    if TRAINS not in roles.values():
        largest = max((described[name].rows["train"] for name in roles if roles[name] == TOO_SMALL), default=0)
        raise FedloomError(
            f"No client is left to train: the largest has {largest:,} training rows. Lower --min-rows."
            if largest
            else "No client is left to train. Name fewer in --exclude or --unseen."
        )
    return roles
