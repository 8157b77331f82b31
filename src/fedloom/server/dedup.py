"""The server's part in deduplication: it relays the clients' encrypted messages, which it cannot read."""

from collections.abc import Collection, Mapping

from fedloom.privacy.psi.party import Turn
from fedloom.privacy.psi.relay import relay
from fedloom.protocol.messages import ApplyDedup, PsiStep
from fedloom.server.accumulators import Gather
from fedloom.server.federation import ClientGroup


def deduplicate_clients(clients: ClientGroup, among: Collection[str]) -> tuple[ClientGroup, list[str]]:
    """Have the clients in `among` count their duplicates, and drop or down-weight them.

    Return the clients as they now describe themselves, and those whom the counts cover. The others keep their rows.
    """

    def exchange(turns: Mapping[str, Turn]) -> dict[str, bytes]:
        messages = Gather()
        clients.runtime.exchange({name: PsiStep(**vars(turn)) for name, turn in turns.items()}, messages)
        return {name: message.sealed for name, message in messages.replies.items()}

    covered = relay([name for name in clients.holding("train") if name in among], exchange)
    descriptions = Gather()
    clients.runtime.exchange(dict.fromkeys(covered, ApplyDedup(covered)), descriptions)
    return ClientGroup(clients.runtime, clients.described | descriptions.replies), covered
