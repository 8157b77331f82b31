"""Have the clients count their duplicates among themselves, and act on the counts."""

from collections.abc import Collection, Mapping

from fedloom.privacy.psi.party import Turn
from fedloom.privacy.psi.relay import relay
from fedloom.protocol.messages import ApplyDedup, PsiStep
from fedloom.server.accumulators import Gather
from fedloom.server.federation import ClientGroup


def deduplicate_clients(clients: ClientGroup, among: Collection[str]) -> tuple[ClientGroup, list[str]]:
    """The clients as they now describe themselves, and those whom the counts cover. The others keep their rows."""

    def exchange(turns: Mapping[str, Turn]) -> dict[str, bytes]:
        clients.runtime.exchange({name: PsiStep(**vars(turn)) for name, turn in turns.items()}, letters := Gather())
        return {name: letter.sealed for name, letter in letters.replies.items()}

    covered, settled = relay([name for name in clients.holding("train") if name in among], exchange), Gather()
    clients.runtime.exchange(dict.fromkeys(covered, ApplyDedup(covered)), settled)
    return ClientGroup(clients.runtime, clients.described | settled.replies), covered
