/** The views of one round's updates. */

import type { ComponentChildren } from "preact";
import { useMemo } from "preact/hooks";
import { Heat } from "../charts/heat";
import { Points } from "../charts/points";
import { percent } from "../format";
import { Await, Card, Empty } from "../parts";
import { isHarmful, type Scene } from "../scene";
import { unpack, useAnswer } from "../server";
import type { Updates } from "../types";
import { Contributions, Layers } from "./polar";

interface Props {
  scene: Scene;
  updates: Updates;
}

function ClientMap({ scene, updates }: Props) {
  const at = unpack(updates.points, 2);
  const points = updates.clients.map((client, row) => {
    const own = scene.run.clients[client];
    return { client, name: own?.name ?? "", isHarmful: isHarmful(own), x: at(row, 0), y: at(row, 1) };
  });
  const furthest = Math.max(...points.flatMap(({ x, y }) => [Math.abs(x), Math.abs(y)]), 0.01);
  return (
    <Points
      name="Map of the clients"
      titles={["First direction", "Second direction"]}
      points={points}
      reach={Math.ceil(furthest * 5.5) / 5}
      chosen={scene.chosen}
      onClient={scene.chooseClient}
    />
  );
}

function Similarity({ scene, updates: { groups, cosines, clients } }: Props) {
  if (clients.length < 2) return <Empty>Only one client trained in this round.</Empty>;
  const isGrouped = groups.length < clients.length;
  const names = groups.map((group, at) => (isGrouped ? `${at + 1}` : (scene.run.clients[group[0] ?? 0]?.name ?? "")));
  const cosine = unpack(cosines, groups.length);
  const side: [string, string[]] = [isGrouped ? "Group of clients" : "Client", names];
  return (
    <Heat
      name="Similarity of updates"
      rows={side}
      columns={side}
      value={(row, column) => (row === column && !isGrouped ? Number.NaN : cosine(row, column))}
      format={(value) => value.toFixed(2).replace(/^(-?)0\./, "$1.")}
      marked={groups.findIndex((group) => group.includes(scene.chosen ?? -1))}
      onRow={(row) => scene.chooseClient(groups[row]?.[0])}
      isSigned
    />
  );
}

/** While the next round is fetched, the last is not drawn again. */
function Kept({ View, scene, updates }: Props & { View: (props: Props) => ComponentChildren }) {
  return useMemo(() => <View {...{ scene, updates }} />, [scene.run, scene.chosen, updates]);
}

export function UpdateViews({ scene }: { scene: Scene }) {
  const { run, round } = scene;
  const why = run.withheld.updates ?? (scene.lastRound ? undefined : "No client has trained yet.");
  const asked = useAnswer("round", why ? null : { run: run.name, round });
  const { shown, groups = [], clients = [] } = asked.answer ?? {};
  const view = (View: (props: Props) => ComponentChildren) =>
    why ? (
      <Empty>{why}</Empty>
    ) : (
      <Await asked={asked} doing="Reading the round">
        {(updates) => <Kept {...{ View, scene, updates }} />}
      </Await>
    );
  const plane = !shown ? "" : ` This plane holds ${percent(shown)} of how they differ.`;
  const pairs = groups.length < clients.length ? "groups of clients that are neighbours on the map" : "clients";
  return (
    <>
      <Card
        title="Map of the clients"
        hint={`Clients that lie close pulled the model the same way in round ${round}. Diamonds are flagged as harmful.${plane}`}
      >
        {view(ClientMap)}
      </Card>
      <Card
        title="Similarity of updates"
        hint={`The cosine between the updates of two ${pairs}, in round ${round}. Green agree; brown pull against each other.`}
      >
        {view(Similarity)}
      </Card>
      <Card
        title="Contributions by round"
        hint="Each spoke is a round, clockwise from the top, and stacks the L2 norms of its updates. A long piece is a large update."
      >
        {why ? <Empty>{why}</Empty> : <Contributions scene={scene} />}
      </Card>
      <Card
        title="Updates by parameter group"
        hint={`Each outline is a client's L2 norm in each part of the model, in round ${round}. Like clients draw like shapes.`}
      >
        {view(Layers)}
      </Card>
    </>
  );
}
